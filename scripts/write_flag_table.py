"""Writes tfrobust/cli/flags.json from the commands' options."""

from tfrobust.cli import COMMANDS, flag_table

if __name__ == "__main__":
    flag_table.PATH.write_text(flag_table.render_table(COMMANDS), "utf-8")
