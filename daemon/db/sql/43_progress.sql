-- Progress: where an email stands, for whoever inserted it.

-- Always one row. All but `key` is null for a key that is free, or another producer's. The daemon names `producer`.
CREATE OR REPLACE FUNCTION lookup(
    INOUT key text, producer text DEFAULT NULL, OUT id bigint, OUT state text, OUT detail text, OUT delivery text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT $1, k.email_id, s.state, s.detail, s.delivery
    FROM (SELECT coalesce(acting_producer(), $2) AS producer OFFSET 0) asker
    LEFT JOIN keys k ON k.mark = key_mark($1) AND (asker.producer IS NULL OR k.producer = asker.producer)
    LEFT JOIN email_states s ON s.id = k.email_id
$$;

-- An email and its continuations as one: the state of any that is unfinished, else accepted if all have the mail.
CREATE OR REPLACE FUNCTION progress(key text, producer text DEFAULT NULL, OUT state text, OUT detail text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    first record := lookup(key, producer);
BEGIN
    SELECT s.state, 'for some recipients: ' || s.detail INTO state, detail FROM email_states s
    WHERE s.continues = first.id AND s.state NOT IN ('accepted', 'partial', 'rejected', 'cancelled', 'expired')
    ORDER BY s.state = 'review' LIMIT 1;
    IF FOUND THEN
        RETURN;
    ELSIF first.state = 'partial' AND (SELECT bool_and(status = 'sent') FROM recipients WHERE email_id = first.id) THEN
        SELECT 'accepted', 'accepted for every recipient, for some by a continuation' INTO state, detail;
    ELSE
        SELECT first.state, first.detail INTO state, detail;
    END IF;
END $$;
