"""`sendledger token`: who may use the page and the API."""

import sys
from typing import Annotated

import msgspec
from cyclopts import App, Parameter

from daemon.cli.context import database
from daemon.store.tokens import Role, create_token, list_tokens, revoke_token

app = App(name="token", help="Create, list and revoke tokens for the page and the HTTP API.")


@app.default
@app.command
async def create(name: str, *, role: Role) -> None:
    """Create a token, and print it. It cannot be shown again.

    Parameters
    ----------
    name
        The person or program that holds it. The ledger records this name as the actor.
    role
        A producer submits emails, an auditor reads all but mail, and an operator reads and decides.
    """
    async with database() as db:
        print(await create_token(db, name, role))
    print(f"This is the {role} token of {name}. Keep it now: only its hash is stored.", file=sys.stderr)


@app.command(name="list")
async def show(*, json: Annotated[bool, Parameter(negative=())] = False) -> None:
    """List the tokens' names and roles."""
    async with database() as db:
        tokens = await list_tokens(db)
    if json:
        print(msgspec.json.encode(tokens).decode())
    elif not tokens:
        print("There are no tokens. Create one with `sendledger token NAME --role operator`.")
    else:
        width = max(len(token.name) for token in tokens)
        for token in tokens:
            revoked = f", revoked {token.revoked_at:%Y-%m-%d}" if token.revoked_at else ""
            print(f"{token.name:{width}}  {token.role:8}  created {token.created_at:%Y-%m-%d}{revoked}")


@app.command
async def revoke(name: str) -> None:
    """Revoke a token, and end its sessions on the page."""
    async with database() as db:
        await revoke_token(db, name)
    print(f"The token of {name} is revoked.")
