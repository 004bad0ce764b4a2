"""`sendledger run` and `sendledger migrate`."""

from daemon.cli.context import current_config, database
from daemon.store.database import database_url, open_database
from daemon.store.migrate import FORMAT
from daemon.store.migrate import migrate as migrate_schema


async def run() -> None:
    """Run the daemon until it is told to stop."""
    from daemon.service import serve

    config = current_config()
    web = None
    if config.web.listen:  # its libraries are loaded only where they are used
        from daemon.web.server import serve_web as web
    with database_url(config) as url:
        async with database(config):
            pass
        await serve(config, url, current_config, web)


async def migrate() -> None:
    """Install or upgrade the schema, and publish the channels. Safe to run again."""
    config = current_config()
    with database_url(config) as url:
        async with open_database(url) as db:
            found = await migrate_schema(db, config)
    done = "was already at" if found == FORMAT else "is now at"
    print(f"The schema {done} format {FORMAT}. Channels: {', '.join(config.channels) or 'none'}.")
