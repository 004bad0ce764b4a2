SET LOCAL search_path = sendledger, pg_temp;

-- Orders: what people told the ledger to stop, and a restore must not undo. Daemons witness them.
-- Retention is left out, because it erases again by itself.
CREATE FUNCTION is_order(type text, data json) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN type IN ('cancelled', 'stop_noted', 'revised', 'erased', 'traces_erased', 'suppressed',
                    'suppression_lifted', 'paused', 'resumed')
        AND CASE WHEN type IN ('erased', 'traces_erased') THEN data ->> 'cause' IS DISTINCT FROM 'retention'
                 WHEN type IN ('paused', 'resumed') THEN data ->> 'scope' <> 'restore' ELSE true END;
CREATE INDEX events_of_order ON events (id) WHERE is_order(type, data);

-- At least the orders committed after the call that returned `last_seal`, or all if that is null; with none, one
-- row of nulls. Ids are not in commit order, but whatever was committed since is unsealed or in a later seal.
CREATE FUNCTION new_orders(last_seal bigint, since timestamptz, but_by text)
RETURNS TABLE (seal bigint, id bigint, at timestamptz, type text, subject text, channel text, cause text)
LANGUAGE plpgsql STABLE SET search_path = sendledger, pg_temp SET plan_cache_mode = force_generic_plan
  SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    least_id bigint := CASE WHEN last_seal IS NULL THEN 0 ELSE least(
        (SELECT min(first_event_id) FROM unsealed),
        (SELECT min(least_event_id) FROM (SELECT least_event_id FROM seals WHERE first_position > last_seal OFFSET 0) s)) END;
BEGIN
    RETURN QUERY
    SELECT (SELECT coalesce(max(first_position), 0) FROM seals), o.*
    FROM (SELECT) one LEFT JOIN (
        SELECT e.id, e.at, e.type, coalesce(e.data ->> 'address_mark', e.data ->> 'scope', f.data ->> 'mark'),
               f.data ->> 'channel', CASE e.type WHEN 'suppressed' THEN e.data ->> 'cause' END
        FROM events e
        LEFT JOIN LATERAL (SELECT data FROM events WHERE email_id = e.email_id AND version = 1 OFFSET 0) f ON true
        WHERE is_order(e.type, e.data) AND e.id >= least_id AND e.at > since AND e.actor <> but_by
    ) o ON true ORDER BY o.id;
END $$;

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
        GRANT EXECUTE ON FUNCTION is_order, new_orders TO sendledger_daemon;
    END IF;
END $$;
