"""The arguments and options that several commands take."""

import click

store = click.argument("store")
run = click.option("--run", metavar="NAME", help="The run, where the store has several.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace files that exist in OUT.")
exclude = click.option(
    "--exclude", metavar="GLOB", multiple=True, help="Leave out matching files and folders. Repeatable."
)
best_mode = click.option(
    "--best-mode",
    type=click.Choice(["min", "max"], case_sensitive=False),
    default="min",
    show_default=True,
    help="Whether the lowest or the highest value is best.",
)
