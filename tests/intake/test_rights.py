import asyncpg
import pytest

FORBIDDEN = {
    "producer": [
        "SELECT FROM sendledger.emails",
        "SELECT FROM sendledger.contents",
        "SELECT FROM sendledger.events",
        "SELECT FROM sendledger.refusals",
        "INSERT INTO sendledger.requests (key, action) VALUES ('order-1', 'approve')",
        "INSERT INTO sendledger.suppressions (address) VALUES ('ana@example.test')",
        "SELECT sendledger.set_pause('all', true)",
        "SELECT sendledger.key_mark('order-1')",
    ],
    "auditor": [
        "SELECT FROM sendledger.contents",
        "SELECT FROM sendledger.drafts",
        "SELECT FROM sendledger.notes",
        "SELECT FROM sendledger.reviews",
        "SELECT FROM sendledger.refusals",
        "SELECT salt FROM sendledger.keys",
        "INSERT INTO sendledger.intents (key) VALUES ('order-2')",
        "INSERT INTO sendledger.requests (key, action) VALUES ('order-1', 'cancel')",
    ],
    "operator": [
        "UPDATE sendledger.email_states SET state = 'accepted'",
        "DELETE FROM sendledger.contents",
        "SELECT sendledger.set_pause('restore', false)",
    ],
}
NOBODY_MAY = [
    "SELECT FROM sendledger.secret",
    "UPDATE sendledger.events SET actor = ''",
    "DELETE FROM sendledger.keys",
]
ONLY_DAEMONS_MAY = [
    "INSERT INTO sendledger.events (type, actor, data) VALUES ('claimed', '', '{}')",
    "SELECT sendledger.record_event('email', 'claimed', '', '{}')",
    "SELECT sendledger.create_resend(1, NULL)",
]


@pytest.mark.parametrize("role", ["producer", "auditor", "operator", "daemon"])
async def test_each_role_has_the_least_it_needs(rig, role):
    await rig.insert("order-1")
    connection = await asyncpg.connect(await rig.login(role))
    for statement in FORBIDDEN.get(role, []) + NOBODY_MAY + (ONLY_DAEMONS_MAY if role != "daemon" else []):
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await connection.execute(statement)
    assert await connection.fetchval("SELECT state FROM sendledger.lookup('order-1')") == "prepared"
    readable = await connection.fetch(
        """SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'sendledger'::regnamespace
           AND relkind = 'v' AND has_table_privilege(oid, 'SELECT')"""
    )
    for (view,) in readable:
        await connection.fetch(f"SELECT * FROM {view}")
    await connection.close()


async def test_a_producer_inserts_reads_no_mail_and_cannot_choose_its_name(rig):
    url = await rig.login("producer")
    connection = await asyncpg.connect(url)
    await connection.execute("SET sendledger.actor = 'somebody else'")
    assert (await rig.insert("order-1", on=connection))["outcome"] == "created"
    assert await connection.fetch("SELECT * FROM sendledger.intents") == []
    assert await connection.fetchval("SELECT state FROM sendledger.lookup('order-2')") is None
    assert f"//{await rig.db.fetchval('SELECT actor FROM sendledger.events')}@" in url
    await connection.close()


async def test_a_request_records_the_login_beside_the_actor(rig):
    await rig.insert("order-1")
    connection = await asyncpg.connect(await rig.login("operator"))
    request = {"key": "order-1", "action": "cancel", "actor": "night shift", "request_key": "ticket-9"}
    first, again = [await rig.insert_into("requests", request, connection) for _ in range(2)]
    assert (first["actor"], first["login"], again["id"]) == (
        "night shift",
        f"operator_{rig.database}",
        first["id"],
    )
    assert await rig.history("order-1") == ["intent_recorded", "requested"]
    await connection.close()


async def test_a_bad_request_is_refused_on_its_row(rig):
    await rig.insert("order-1")
    for columns, cause in [
        ({"action": "delete"}, "action must be"),
        ({"action": "cancel", "key": "order-2"}, "no email"),
        ({"action": "abandon"}, "needs a reason"),
        ({"action": "retry", "reason": "asked"}, "needs a request_key"),
        ({"action": "resend", "reason": "asked", "request_key": "ticket-"}, "unfilled template"),
        ({"action": "approve", "version": "two"}, "must be a number"),
        ({"action": "revise"}, "needs new content"),
        ({"action": "revise", "recipients": "nobody"}, "not an email address"),
    ]:
        row = await rig.insert_into("requests", {"key": "order-1"} | columns)
        stored = await rig.db.fetchrow(
            "SELECT verdict, detail FROM sendledger.requests WHERE id = $1", row["id"]
        )
        assert row["verdict"] == stored["verdict"] == "refused"
        assert cause in stored["detail"]


async def test_even_the_owner_cannot_change_the_record_by_accident(rig):
    await rig.insert("order-1")
    for statement in ("UPDATE {} SET id = id", "TRUNCATE {} CASCADE"):
        for table in ("events", "contents"):
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await rig.db.execute(statement.format(f"sendledger.{table}"))
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await rig.db.execute("DELETE FROM sendledger.events")


async def test_no_function_is_public_and_each_definer_pins_its_path(rig):
    loose = await rig.db.fetch(
        """SELECT proname FROM pg_proc WHERE pronamespace = 'sendledger'::regnamespace
           AND (has_function_privilege('public', oid, 'EXECUTE')
                OR prosecdef AND NOT coalesce(proconfig, '{}') @> '{"search_path=sendledger, pg_temp"}')"""
    )
    assert loose == []


async def test_an_id_in_braces_is_never_taken_for_a_key(rig):
    first, numbered = await rig.insert("order-1"), await rig.insert("#1")
    asked = [await rig.insert_into("requests", {"key": key, "action": "cancel"}) for key in ("{{#1}}", "#1")]
    assert [row["email_id"] for row in asked] == [first["id"], numbered["id"]]
