-- Split messages. An SMTP client may send one raw message in several transactions, each with some of its recipients,
-- and may group them differently when it tries again. Each transaction becomes a part: an email of its own, for the
-- people whom no earlier part has. The parts' keys share a stem, which is the message's key.
--
-- Erasure and a restore can leave nothing of a part but marks, so marks decide who is covered. The marks of a message's
-- parts begin with the same 12 digits, and each part's first event and witnessed attempts have a mark for each person.

-- Held, shared, while the daemon records a part. A recovery waits for it before it looks for regrouped parts.
CREATE OR REPLACE FUNCTION parts_lock() RETURNS bigint LANGUAGE sql IMMUTABLE
    RETURN x'73656e6470617274'::bigint;

-- What stands for a key where a message has only its Message-ID.
CREATE OR REPLACE FUNCTION message_key(secret_value bytea, channel text, c contents) RETURNS text LANGUAGE sql STABLE
    RETURN 'message/' || hex(keyed(secret_value, 'message', concat(channel, ' ', c.message_id, c.raw_digest, c.return_path)));

-- The least mark that a part of the same message can have, with `digit` 0, and the greatest, with f.
CREATE OR REPLACE FUNCTION message_bound(mark uuid, digit text) RETURNS uuid LANGUAGE sql IMMUTABLE
    RETURN rpad(left(hex(mark), 12), 32, digit)::uuid;

CREATE OR REPLACE FUNCTION part_mark(secret_value bytea, stem_mark uuid, key text) RETURNS uuid LANGUAGE sql STABLE
    RETURN (left(hex(stem_mark), 12) || right(hex(keyed(secret_value, 'key', key)), 20))::uuid;

-- The key and the mark of the part that is for exactly these people.
CREATE OR REPLACE FUNCTION name_part(secret_value bytea, stem text, stem_mark uuid, people text[], OUT key text, OUT mark uuid)
LANGUAGE plpgsql STABLE AS $$ BEGIN
    key := stem || '/part/' || left(hex(keyed(secret_value, 'part', stem || measured_people(people))), 16);
    mark := part_mark(secret_value, stem_mark, key);
END $$;

-- Null unless the key has the form of a part's.
CREATE OR REPLACE FUNCTION stem_of(key text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN key ~ '/part/[0-9a-f]{16}$' THEN left(key, -22) END;

-- Whether this ledger made up the key, for a part that was for exactly these people.
CREATE OR REPLACE FUNCTION names_part(secret_value bytea, key text, people text[]) RETURNS boolean LANGUAGE sql STABLE
    RETURN stem_of(key) IS NOT NULL AND key = (name_part(secret_value, stem_of(key), NULL, people)).key;

-- A mark for each person, the same in every part of a message: 8 digits for the content, then 16 for the person.
-- They outlast erasure, so both depend on the content: without the whole message, no address can be tested against them.
CREATE OR REPLACE FUNCTION recipient_marks(mark uuid, raw_digest text, people text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    secret_value bytea := (SELECT value FROM secret);
    message text := left(hex(mark), 12) || raw_digest;
    content text := left(hex(keyed(secret_value, 'content', message)), 8);
    marks text[];
BEGIN
    FOR n IN 1 .. cardinality(people) LOOP
        marks[n] := content || left(hex(keyed(secret_value, 'recipient', message || people[n])), 16);
    END LOOP;
    RETURN marks;
END $$;

-- Every sign of a part of the message that has this mark. `recipients` are their marks, or null if nothing says whom
-- the part was for. A send that a restore forgot has its `account`, and the earliest time at which it may have begun.
CREATE OR REPLACE FUNCTION signs_of_parts(of_mark uuid)
RETURNS TABLE (mark uuid, email_id bigint, recipients text[], account text, started_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT k.mark, k.email_id, nullif(ARRAY(SELECT json_array_elements_text(e.data -> 'recipient_marks')), '{}'),
           e.data ->> 'account', (e.data ->> 'started_at')::timestamptz
    FROM sendledger.keys k, LATERAL (SELECT * FROM sendledger.events WHERE email_id = k.email_id OFFSET 0) e
    WHERE k.mark BETWEEN sendledger.message_bound(of_mark, '0') AND sendledger.message_bound(of_mark, 'f') AND CASE e.type
        WHEN 'intent_recorded' THEN e.data -> 'recipient_marks' IS NOT NULL AND e.data -> 'continues' IS NULL
        WHEN 'intent_recovered' THEN NOT EXISTS (
            SELECT FROM sendledger.events WHERE email_id = k.email_id AND type = 'attempt_recovered' OFFSET 0)
        -- A later part's mark depends on its people. But the stem goes to whoever comes first, so an attempt that is
        -- older than its email may have been for others.
        WHEN 'attempt_recovered' THEN e.data -> 'recipient_marks' IS NOT NULL
            OR sendledger.stem_of(k.key) IS NULL AND (e.data ->> 'started_at')::timestamptz < (
                SELECT created_at FROM sendledger.email_states WHERE id = k.email_id AND continues IS NULL) END
    UNION ALL
    SELECT mark, NULL, NULL, account, since FROM sendledger.stray_copies
    WHERE mark BETWEEN sendledger.message_bound(of_mark, '0') AND sendledger.message_bound(of_mark, 'f')
$$;

-- Answers an envelope whose people are all covered. `holder` covers the first of them. `is_same_part` says that it
-- was for exactly these people, so that a restored database can take its content back from this repeat.
CREATE OR REPLACE FUNCTION repeat_part(holder bigint, is_same_part boolean, c contents, sent_by text, INOUT answer intents)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    k keys;
BEGIN
    SELECT * INTO k FROM keys WHERE email_id = holder FOR KEY SHARE;  -- holds off erasure only
    IF k.salt IS NOT NULL THEN
        answer.key := k.key;
        SELECT people, recipients, cc, bcc INTO c.people, c.recipients, c.cc, c.bcc FROM contents WHERE id = k.content_id;
    ELSIF k.erased OR NOT is_same_part THEN
        PERFORM record_event('email', 'intent_repeated', acting(), '{}', holder);
        SELECT id, state, 'duplicate', 'the same email is already recorded; nothing more is sent'
        INTO answer.id, answer.state, answer.outcome, answer.detail FROM email_states WHERE id = holder;
        RETURN;
    END IF;
    answer := record_repeat(k.mark, c, sent_by, answer);
END $$;

CREATE OR REPLACE FUNCTION refuse_part(erased boolean, INOUT answer intents) LANGUAGE plpgsql AS $$ BEGIN
    answer.code := CASE WHEN erased THEN 'key_erased' ELSE 'key_forgotten' END;
    answer.field := 'key';
    answer.detail := CASE WHEN erased THEN 'an erased email has this key, and it had other content or recipients'
        ELSE 'a restored database forgot mail under this key or Message-ID, and cannot tell whether it was sent or stopped '
             'for these recipients' END
        || '. Nothing more is sent. If they have not had the message, send it under a new key';
END $$;

-- Records a raw message for those of its people whom no part covers, or else as a repeat, or refuses it. The answer
-- comes in with the stem as its key, and for a new email gains only its id. With `stem_is_first`, the first part
-- takes the stem as its own key.
CREATE OR REPLACE FUNCTION record_part(
    secret_value bytea, stem_is_first boolean, held boolean, c contents, send_at timestamptz, expires_at timestamptz,
    sent_by text, INOUT answer intents
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    stem CONSTANT text := answer.key;
    stem_mark CONSTANT uuid := keyed(secret_value, 'key', stem);
    first keys;
    own_mark uuid;
    wanted text[];
    sign record;
    holder record;
    covered text[] := '{}';
    unknown uuid[] := '{}';  -- parts that may have been for anyone
    has_other_content boolean := false;
    rest contents;
BEGIN
    -- Only the daemon takes these locks, since a batch in SQL could fill the lock table, or hold up a recovery.
    IF current_setting('sendledger.actor', true) <> '' THEN
        PERFORM pg_advisory_xact_lock_shared(parts_lock()),
                CASE WHEN NOT stem_is_first THEN pg_advisory_xact_lock(hashtextextended(stem, 0)) END;
    END IF;
    IF NOT EXISTS (
        SELECT FROM (SELECT mark FROM keys UNION ALL SELECT mark FROM stray_copies) known
        WHERE mark BETWEEN message_bound(stem_mark, '0') AND message_bound(stem_mark, 'f'))
    THEN  -- the usual case: the message is new
        own_mark := stem_mark;
        IF NOT stem_is_first THEN
            SELECT * INTO answer.key, own_mark FROM name_part(secret_value, stem, stem_mark, c.people);
        END IF;
        answer.id := record_intent(answer.key, own_mark, answer.channel, held, c, send_at, expires_at, acting(),
                                   producer => sent_by);
        IF answer.id IS NOT NULL THEN
            RETURN;
        END IF;
    END IF;
    SELECT * INTO first FROM keys WHERE mark = stem_mark AND stem_is_first FOR NO KEY UPDATE;  -- one part at a time

    wanted := recipient_marks(stem_mark, c.raw_digest, c.people);
    FOR sign IN SELECT * FROM signs_of_parts(stem_mark) ORDER BY email_id DESC, mark LOOP
        IF sign.recipients IS NULL THEN
            unknown := unknown || sign.mark;
        ELSIF left(sign.recipients[1], 8) <> left(wanted[1], 8) THEN
            -- Only the first part or a forgotten send counts. Any other may be of a message with the same 12 digits.
            has_other_content := has_other_content OR stem_is_first AND (sign.mark = stem_mark OR sign.account IS NOT NULL);
        ELSE
            covered := covered || sign.recipients;
            IF wanted[1] = ANY (sign.recipients) THEN
                holder := sign;
            END IF;
        END IF;
    END LOOP;
    IF covered <> '{}' THEN
        SELECT c.recipients, c.cc, c.bcc INTO rest.recipients, rest.cc, rest.bcc;
        rest := keep_people(rest, ARRAY(SELECT n::integer - 1 FROM unnest(wanted) WITH ORDINALITY w (person, n)
                                        WHERE person NOT IN (SELECT unnest(covered))));
        IF rest.people IS NOT NULL THEN
            SELECT rest.people, rest.recipients, rest.cc, rest.bcc INTO c.people, c.recipients, c.cc, c.bcc;
        END IF;
    END IF;
    SELECT * INTO answer.key, own_mark FROM name_part(secret_value, stem, stem_mark, c.people);
    IF covered <> '{}' AND rest.people IS NULL THEN
        answer.key := CASE WHEN holder.mark = own_mark THEN answer.key ELSE stem END;
        answer := repeat_part(holder.email_id, holder.mark IN (stem_mark, own_mark) AND holder.recipients = wanted,
                              c, sent_by, answer);
        RETURN;
    ELSIF stem_is_first AND first.mark IS NULL THEN
        SELECT stem, stem_mark INTO answer.key, own_mark;
    END IF;

    IF (first.salt IS NOT NULL OR first.erased) AND first.producer IS DISTINCT FROM sent_by OR first.salt IS NOT NULL
        AND (SELECT raw_digest FROM contents WHERE id = first.content_id) IS DISTINCT FROM c.raw_digest
    THEN  -- the key is another email's: a conflict with the part for the same people, or a refusal
        IF NOT EXISTS (SELECT FROM keys WHERE mark = own_mark AND salt IS NOT NULL) THEN
            SELECT stem, stem_mark INTO answer.key, own_mark;
        END IF;
    ELSIF first.erased OR has_other_content OR unknown <> '{}' AND own_mark <> ALL (unknown) OR EXISTS (
        -- The witness does not say whether this was a cancellation, which would stop later parts too.
        SELECT FROM events WHERE email_id = first.email_id AND actor = 'recover' AND type IN ('cancelled', 'stop_noted'))
    THEN
        answer.key := stem;
        answer := refuse_part(first.erased, answer);
        RETURN;
    ELSE
        answer.id := record_intent(answer.key, own_mark, answer.channel, held, c, send_at, expires_at, acting(),
                                   producer => sent_by);
        IF answer.id IS NOT NULL THEN
            IF first.mark IS NOT NULL THEN
                -- Makes the lock above fail in a transaction whose snapshot lacks this part.
                UPDATE keys SET erased = erased WHERE mark = stem_mark;
                PERFORM inherit_cancellation(answer.id);
            END IF;
            RETURN;
        ELSIF own_mark = stem_mark THEN  -- another part took the stem meanwhile
            answer := record_part(secret_value, stem_is_first, held, c, send_at, expires_at, sent_by, answer);
            RETURN;
        END IF;
    END IF;
    answer := record_repeat(own_mark, c, sent_by, answer);
END $$;

-- Unsent parts that were recorded after a restore, before anything showed that a forgotten part may have reached
-- their people. One that has the forgotten part's own mark is left out, since that send is recorded as its attempt.
CREATE OR REPLACE FUNCTION regrouped_parts() RETURNS TABLE (mark text, account text, started_at timestamptz)
LANGUAGE sql STABLE SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT DISTINCT ON (part.mark) hex(part.mark), sent.account, sent.started_at
    FROM (SELECT DISTINCT message_bound(mark, '0') AS bound FROM (
              SELECT mark FROM stray_copies UNION ALL
              SELECT k.mark FROM events e JOIN keys k USING (email_id) WHERE e.type = 'attempt_recovered') marks) message,
    LATERAL (
        SELECT k.mark, s.created_at, ARRAY(SELECT json_array_elements_text(e.data -> 'recipient_marks')) AS recipients
        FROM keys k JOIN email_states s ON s.id = k.email_id JOIN events e ON e.email_id = s.id AND e.version = 1
        WHERE k.mark BETWEEN message.bound AND message_bound(message.bound, 'f') AND e.data -> 'recipient_marks' IS NOT NULL
          AND s.state NOT IN ('cancelled', 'rejected', 'expired') AND s.attempts = 0 AND s.continues IS NULL
          AND NOT EXISTS (SELECT FROM stray_copies WHERE mark = k.mark) OFFSET 0) part,
    LATERAL signs_of_parts(part.mark) sent
    WHERE sent.account IS NOT NULL AND CASE WHEN sent.recipients IS NULL THEN sent.started_at < part.created_at
        ELSE sent.recipients && part.recipients OR left(sent.recipients[1], 8) <> left(part.recipients[1], 8) END
    ORDER BY part.mark, sent.started_at
$$;
