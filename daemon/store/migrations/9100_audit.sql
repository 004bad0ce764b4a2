SET LOCAL search_path = sendledger, pg_temp;

-- Each key's last checkpoint in every 128 positions. These are for exports: the ones that bind the
-- database's owner are the copies outside it.
CREATE TABLE checkpoints (
    origin text NOT NULL,
    size bigint NOT NULL,
    peaks bytea[] NOT NULL,  -- the roots of the tree's full subtrees, largest first
    leaf bytea NOT NULL,  -- the last
    key text NOT NULL,  -- the public half
    note text NOT NULL
);
CREATE UNIQUE INDEX checkpoints_thinned ON checkpoints (key, origin, (size / 128));
CREATE INDEX checkpoints_by_size ON checkpoints (size);

DO $$ BEGIN IF to_regrole('sendledger_daemon') IS NOT NULL THEN
    GRANT SELECT ON checkpoints TO sendledger_auditor, sendledger_operator, sendledger_daemon;
    GRANT INSERT, UPDATE ON checkpoints TO sendledger_daemon;
END IF; END $$;
