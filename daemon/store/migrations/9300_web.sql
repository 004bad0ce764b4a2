SET LOCAL search_path = sendledger, pg_temp;

-- Who may use the page and the API. A token is 256 random bits, so a plain hash of it cannot be reversed.
CREATE TABLE tokens (
    hash bytea PRIMARY KEY,
    name text NOT NULL,  -- the actor in the ledger
    role text NOT NULL CHECK (role IN ('producer', 'operator', 'auditor')),
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE UNIQUE INDEX tokens_in_use ON tokens (name) WHERE revoked_at IS NULL;

-- A browser's cookie stands for a token, so that the token itself is not kept there.
CREATE TABLE web_sessions (
    hash bytea PRIMARY KEY,
    token_hash bytea NOT NULL REFERENCES tokens,
    expires_at timestamptz NOT NULL
);

-- With the projections: search by delivery. The send path writes no entry.
CREATE INDEX IF NOT EXISTS email_states_by_delivery ON email_states (delivery, id) WHERE delivery IS NOT NULL;

DO $$ BEGIN IF to_regrole('sendledger_daemon') IS NOT NULL THEN
    GRANT SELECT, INSERT, UPDATE (revoked_at) ON tokens TO sendledger_daemon;
    GRANT SELECT, INSERT, DELETE ON web_sessions TO sendledger_daemon;
END IF; END $$;
