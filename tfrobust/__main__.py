from tfrobust.cli import main

main()
