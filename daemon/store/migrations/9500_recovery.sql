SET LOCAL search_path = sendledger, pg_temp;

-- Orders: what people told the ledger to stop, and a restore must not undo. Daemons witness them.
-- Retention is left out, because it erases again by itself.
CREATE FUNCTION is_order(type text, data json) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN type IN ('cancelled', 'stop_noted', 'revised', 'erased', 'traces_erased', 'suppressed',
                    'suppression_lifted', 'paused', 'resumed')
        AND CASE WHEN type IN ('erased', 'traces_erased') THEN data ->> 'cause' IS DISTINCT FROM 'retention'
                 WHEN type IN ('paused', 'resumed') THEN data ->> 'scope' <> 'restore' ELSE true END;
CREATE INDEX events_of_order ON events (id) WHERE is_order(type, data);

-- Witness files that hold what this database lacks. The pause `restore` stays until each is merged.
CREATE TABLE objections (
    file text PRIMARY KEY,
    place text NOT NULL  -- host and folder
);

-- The lost orders that `sendledger recover` has merged, by the id and time that their events had.
CREATE TABLE recovered_orders (
    event_id bigint,
    at timestamptz,
    subject text,  -- a mark, or a pause's scope
    PRIMARY KEY (event_id, at)
);

DO $$ BEGIN
    IF to_regrole('sendledger_daemon') IS NOT NULL THEN
        GRANT SELECT ON objections, recovered_orders TO sendledger_auditor, sendledger_operator, sendledger_daemon;
        GRANT INSERT, DELETE ON objections, recovered_orders TO sendledger_daemon;
        GRANT EXECUTE ON FUNCTION is_order TO sendledger_daemon;
    END IF;
END $$;
