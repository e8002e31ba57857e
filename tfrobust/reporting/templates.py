"""The HTML templates of this package. They escape every value."""

import jinja2

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfrobust.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
