-- Cancelling a split message: a request about its first part is passed on to the later ones.

-- Asks for a later part to be cancelled, in the name of whoever asked that of the first, unless that has been done.
CREATE OR REPLACE FUNCTION cancel_part(part_id bigint, request events) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    request_id bigint;
BEGIN
    IF EXISTS (SELECT FROM events WHERE email_id = part_id AND id > request.id AND type = 'requested'
                 AND data ->> 'action' = 'cancel' AND data -> 'version' IS NULL AND data -> 'digest' IS NULL)
    THEN
        RETURN;
    END IF;
    request_id := nextval('event_ids');
    INSERT INTO request_states VALUES (request_id, part_id, NULL);
    PERFORM record_event('email', 'requested', request.actor,
        json_build_object('action', 'cancel', 'login', request.data ->> 'login'), part_id,
        note => 'passed on from email #' || request.email_id, id => request_id);
    PERFORM pg_notify('sendledger_work', 'request');
END $$;

-- Passes a request to cancel a message's first part on to the parts that it has now.
CREATE OR REPLACE FUNCTION cancel_later_parts(request_id bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM cancel_part(part.email_id, request)
    FROM events request JOIN keys k USING (email_id), LATERAL (
        SELECT * FROM keys p WHERE p.mark BETWEEN message_bound(k.mark, '0') AND message_bound(k.mark, 'f') OFFSET 0) part
    WHERE request.id = request_id AND stem_of(part.key) = k.key;
END $$;

-- Cancels a later part if that was asked of the first, unless the request was stale or a retry has undone it.
CREATE OR REPLACE FUNCTION inherit_cancellation(part_id bigint) RETURNS void
LANGUAGE plpgsql SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM cancel_part(part_id, request) FROM events request
    WHERE request.email_id = (
            SELECT first.email_id FROM keys part JOIN keys first ON first.mark = key_mark(stem_of(part.key))
            WHERE part.email_id = part_id AND message_bound(first.mark, '0') = message_bound(part.mark, '0'))
      AND request.type = 'requested' AND request.data ->> 'action' = 'cancel' AND NOT EXISTS (
          SELECT FROM events later WHERE later.email_id = request.email_id AND later.id > request.id
            AND (later.type = 'retry_ordered' OR later.type = 'request_answered'
                 AND later.data ->> 'request_id' = request.id::text AND later.data ->> 'field' IS NOT NULL));
END $$;

-- A part and a cancellation that commit at the same time do not see each other, and a verdict takes a moment. So each
-- claim of a part looks again. The request that this makes keeps the attempt from starting.
CREATE OR REPLACE FUNCTION notice_part_claim() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT key LIKE '%/part/%' FROM sendledger.keys WHERE email_id = NEW.email_id) THEN
        PERFORM sendledger.inherit_cancellation(NEW.email_id);
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER part_claim AFTER INSERT ON events FOR EACH ROW WHEN (NEW.type = 'claimed')
    EXECUTE FUNCTION notice_part_claim();
