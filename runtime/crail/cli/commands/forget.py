import click

from crail.cli import store
from crail.cli.options import Label


@click.command(short_help="Stop listing a NameNode that is gone for good.")
@click.argument("name", type=Label())
def forget(name: str) -> None:
    """Stop listing a NameNode that is away, given its name or address.

    If it is started again after all, it catches up and is listed again.
    """
    with store.admin() as admin:
        if not any(name in (each.name, each.address) for each in admin.status().namenodes):
            raise click.ClickException(f"no NameNode is called {name!r}; `crail status` lists them")
        admin.forget_namenode(name)
    click.echo(f"{name} is forgotten")
