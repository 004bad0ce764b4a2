-- Intents: taking a new email, a repeat or a refusal.

-- The login, unless the daemon speaks for the holder of a token.
CREATE OR REPLACE FUNCTION acting() RETURNS text LANGUAGE sql STABLE
    RETURN CASE WHEN current_setting('sendledger.actor', true) <> ''
                     AND has_table_privilege(session_user, 'events'::regclass, 'INSERT')
                THEN current_setting('sendledger.actor', true) ELSE session_user::text END;

CREATE OR REPLACE FUNCTION iso(moment timestamptz) RETURNS text LANGUAGE sql STABLE
    RETURN to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"');

-- Appends an event that takes no version, and its note if there is one.
CREATE OR REPLACE FUNCTION record_event(
    stream text, type text, actor text, data json, email_id bigint DEFAULT NULL, became text DEFAULT NULL,
    note text DEFAULT NULL, label text DEFAULT NULL, private_digest bytea DEFAULT NULL, id bigint DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql SET search_path = sendledger, pg_temp AS $$
DECLARE
    event_id bigint := coalesce(id, nextval('event_ids'));
    salt uuid;
BEGIN
    IF note IS NOT NULL OR label IS NOT NULL THEN
        salt := gen_random_uuid();
        note := coalesce(note, '');
        private_digest := salted(salt, note || coalesce(E'\n' || label, ''));
        INSERT INTO notes VALUES (event_id, salt, note, label);
    END IF;
    INSERT INTO events (id, email_id, stream, type, actor, data, became, private_digest)
    VALUES (event_id, email_id, stream, type, actor, json_strip_nulls(data), became, private_digest);
    INSERT INTO unsealed VALUES (event_id, ARRAY[event_id]);
    RETURN event_id;
END $$;

CREATE OR REPLACE FUNCTION record_refusal(view text, cause text, reason text, input jsonb) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    salt uuid := gen_random_uuid();
    event_id bigint;
BEGIN
    input := jsonb_strip_nulls(input - ARRAY['id', 'outcome', 'state', 'detail', 'verdict', 'code']);
    event_id := record_event('refusal', 'refused', acting(),
        json_build_object('view', view, 'cause', cause, 'producer', acting_producer()),
        became => CASE view WHEN 'intents' THEN 'refused' END, private_digest => salted(salt, reason || input::text));
    INSERT INTO refused_inputs VALUES (event_id, salt, left(input ->> 'key', 1000), reason, input);
    RAISE WARNING 'sendledger refused a row of % (%): see id % in sendledger.%', view, cause, event_id,
        CASE view WHEN 'intents' THEN 'refusals' ELSE view END;
    RETURN event_id;
END $$;

-- What is kept of a row that is past the limits.
CREATE OR REPLACE FUNCTION shortened(INOUT given intents) LANGUAGE plpgsql STABLE AS $$ BEGIN
    -- The row is named once, since planning copies it for each mention.
    EXECUTE (SELECT format('SELECT %s FROM (SELECT $1 AS whole OFFSET 0) one',
                           string_agg(format('left((whole).%I::text, 2000)', attname), ', ' ORDER BY attnum))
             FROM pg_attribute WHERE attrelid = 'intents'::regclass AND attnum > 0) INTO given USING given;
END $$;

-- Writes a new email's key, content, first event and first row. Returns null if the key is taken.
CREATE OR REPLACE FUNCTION record_intent(
    key text, new_mark uuid, channel text, held boolean, c contents, send_at timestamptz, expires_at timestamptz,
    actor text, resend_of bigint DEFAULT NULL, continues bigint DEFAULT NULL, places integer[] DEFAULT NULL,
    producer text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    salt uuid := gen_random_uuid();
    at timestamptz := clock_timestamp();
    state text := CASE WHEN held THEN 'held' ELSE 'prepared' END;
    data json;
    remainder bytea;
BEGIN
    c.id := nextval('event_ids');
    c.email_id := nextval('email_ids');
    IF coalesce(resend_of, continues) IS NOT NULL THEN
        SELECT k.producer INTO producer FROM keys k WHERE k.email_id = coalesce(resend_of, continues);
    END IF;
    INSERT INTO keys VALUES (new_mark, c.email_id, c.id, salt, false, key, producer) ON CONFLICT (mark) DO NOTHING;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    c.digest := content_digest(salt, channel, c);
    remainder := remainder_digest(salt, key, c);
    data := concat('{"mark":"', hex(new_mark), '","channel":', to_json(channel), ',"content_id":', c.id,
        ',"digest":"', c.digest, '","size":', c.size, CASE WHEN held THEN ',"held":true' END,
        ',"send_at":"' || iso(send_at) || '"', ',"expires_at":"' || iso(expires_at) || '"',
        ',"follows":' || c.follows, ',"resend_of":' || resend_of,
        ',"continues":' || continues, ',"only":' || to_json(places), ',"producer":' || to_json(producer),
        ',"people":' || nullif(cardinality(c.people), 1), CASE WHEN c.raw_digest IS NOT NULL THEN
        ',"recipient_marks":' || to_json(recipient_marks(new_mark, c.raw_digest, c.people)) END, '}');
    INSERT INTO contents VALUES (c.*);
    INSERT INTO events VALUES (c.id, c.email_id, at, 1, 'email', 'intent_recorded', actor, data, NULL, state, remainder);
    INSERT INTO unsealed VALUES (c.id, ARRAY[c.id]);
    INSERT INTO email_states (id, created_at, updated_at, due_at, deadline, content_id, version, channel, state,
                              queue, digest, detail, next_step, continues, places)
    VALUES (c.email_id, at, at, CASE WHEN NOT held THEN greatest(at, send_at) END, expires_at, c.id, 1, channel, state,
            CASE WHEN NOT held THEN 'channel:' || channel END, c.digest,
            CASE WHEN held THEN 'awaits approval' ELSE 'waiting to be sent' END,
            CASE WHEN held THEN 'read it, then approve, revise or cancel' ELSE 'none: the daemon sends it when due' END,
            continues, places);
    IF pg_notify('sendledger_work', 'channel:' || channel) IS NULL THEN END IF;  -- an expression needs no executor
    RETURN c.email_id;
END $$;

-- The key is known. Reads the email's row but takes no lock on it, so no worker waits for a producer.
-- The settings keep a plan that was made for small tables from serving a long batch.
CREATE OR REPLACE FUNCTION record_repeat(known_mark uuid, c contents, sent_by text, INOUT answer intents)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    k keys;
    present_content_id bigint;
    same_people boolean;
    same_content boolean;
BEGIN
    SELECT * INTO k FROM keys WHERE mark = known_mark FOR KEY SHARE;  -- holds off erasure only
    SELECT s.state, s.content_id INTO answer.state, present_content_id FROM email_states s WHERE s.id = k.email_id;
    answer.id := k.email_id;
    answer.outcome := 'duplicate';
    c.id := nextval('event_ids');
    c.email_id := k.email_id;
    IF k.erased AND k.producer IS NOT DISTINCT FROM sent_by THEN
        PERFORM record_event('email', 'intent_repeated', acting(), '{}', k.email_id, id => c.id);
        answer.detail := 'this key was used before, and its content has been erased; nothing more is sent';
        RETURN;
    ELSIF k.salt IS NULL AND NOT k.erased THEN  -- recovered after a restore: the repeat tells us what the email was
        UPDATE keys SET key = answer.key, salt = coalesce(salt, gen_random_uuid()), content_id = coalesce(content_id, c.id),
                        producer = sent_by
        WHERE mark = known_mark RETURNING * INTO k;
    END IF;
    c.digest := content_digest(k.salt, answer.channel, c);
    IF k.content_id = c.id THEN
        INSERT INTO contents VALUES (c.*);
    END IF;
    SELECT bool_or(old.digest = c.digest), bool_or(old.people @> c.people AND old.people <@ c.people)
    INTO same_content, same_people
    FROM contents old WHERE old.id IN (k.content_id, present_content_id);
    IF same_content THEN
        PERFORM record_event('email', 'intent_repeated', acting(), '{}', k.email_id, note => c.source, id => c.id);
        answer.detail := 'the same email is already recorded; nothing more is sent';
    ELSIF k.producer IS DISTINCT FROM sent_by THEN
        SELECT NULL, NULL, 'other_producer', 'key' INTO answer.id, answer.state, answer.code, answer.field;
        answer.detail := 'this key already belongs to another producer''s email. Choose another key';
    ELSIF same_people THEN
        INSERT INTO contents VALUES (c.*);
        PERFORM record_event('email', 'intent_conflicted', acting(),
            json_build_object('content_id', c.id, 'digest', c.digest), k.email_id, 'conflict',
            private_digest => remainder_digest(k.salt, k.key, c), id => c.id);
        answer.outcome := 'conflict';
        answer.detail := 'this key already has other content; the first draft stands, and this one was kept but not used';
    ELSE
        SELECT NULL, NULL, 'other_recipients', 'key' INTO answer.id, answer.state, answer.code, answer.field;
        answer.detail := 'this key already belongs to an email to other recipients. Is a value missing from the key?';
    END IF;
END $$;

-- Its plans are generic, since a plan for particular values holds copies of them, and they may be large.
CREATE OR REPLACE FUNCTION take_intent() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    answer intents;
    limits producers := acting_limits();
    c contents;
    held boolean;
    secret_value bytea;
    mark uuid;
    send_at timestamptz;
    expires_at timestamptz;
    by_message_id boolean;
BEGIN
    answer.key := NEW.key;
    answer.channel := coalesce(trimmed(left(NEW.channel, 200)), limits.channels[1], 'default');
    -- Nothing is written in this block, so it costs no transaction id however many rows a batch has.
    BEGIN
        answer.key := CASE WHEN NEW.key_seconds IS DISTINCT FROM 'auto' OR NEW.key <> '' THEN read_key('key', NEW.key) END;
        SELECT value, (SELECT approval FROM channels WHERE name = answer.channel) INTO secret_value, held FROM secret;
        IF held IS NULL AND coalesce(answer.channel = ANY (limits.channels), true) THEN  -- else its limits refuse it
            PERFORM refuse('unknown_channel', 'channel', format('there is no channel %s. Known channels: %s',
                quoted(answer.channel), coalesce((SELECT string_agg(name, ', ' ORDER BY name) FROM channels), 'none')));
        END IF;
        c := read_content(NEW, c);
        IF NEW.send_at <> '' OR NEW.expires_at <> '' THEN
            send_at := read_time('send_at', NEW.send_at);
            expires_at := read_time('expires_at', NEW.expires_at);
            IF expires_at <= send_at THEN
                PERFORM refuse('bad_time', 'expires_at',
                    'expires_at is not after send_at, so the email could never be sent');
            END IF;
        END IF;
        IF trimmed(left(NEW.follows, 2000)) IS NOT NULL THEN
            c.follows := (lookup(read_key('follows', NEW.follows))).id;
            IF c.follows IS NULL THEN
                PERFORM refuse('unknown_key', 'follows', format('follows: no email has the key %s', quoted(NEW.follows)));
            END IF;
        END IF;
        by_message_id := NEW.key_seconds = 'auto' AND answer.key IS NULL AND c.message_id IS NOT NULL
                         AND coalesce(limits.same_mail_seconds, 0) = 0;
        IF by_message_id THEN
            answer.key := message_key(secret_value, answer.channel, c);
        END IF;
        IF NEW.key_seconds <> '' THEN
            answer.key := scoped_key(limits, answer.key, NEW.key_seconds, answer.channel, c);
        END IF;
        IF limits.name IS NOT NULL THEN
            PERFORM check_limits(limits, answer.key, answer.channel, c);
        END IF;
    EXCEPTION WHEN SQLSTATE 'SL001' THEN
        GET STACKED DIAGNOSTICS answer.code = MESSAGE_TEXT, answer.field = COLUMN_NAME, answer.detail = PG_EXCEPTION_DETAIL;
    WHEN data_exception OR program_limit_exceeded THEN
        answer.code := 'unreadable';
        answer.detail := 'the row could not be read: ' || left(SQLERRM, 200);
    END;
    IF answer.code IS NULL THEN
        mark := keyed(secret_value, 'key', answer.key);
        IF answer.key LIKE '%/part/%' AND key_mark(answer.key) <> mark THEN  -- the key that a part was given
            answer := record_repeat(key_mark(answer.key), c, limits.name, answer);
        ELSIF answer.key LIKE '%/part/%' AND names_part(secret_value, answer.key, c.people) THEN  -- and a restore forgot it
            answer := refuse_part(false, answer);
        -- A key that is made up for one envelope has no parts.
        ELSIF c.raw_digest IS NOT NULL AND (by_message_id OR NEW.key <> '') THEN
            answer := record_part(secret_value, by_message_id IS NOT TRUE, held, c, send_at, expires_at, limits.name, answer);
        ELSE
            answer.id := record_intent(answer.key, mark, answer.channel, held, c, send_at, expires_at, acting(),
                                       producer => limits.name);
            IF answer.id IS NULL THEN
                answer := record_repeat(mark, c, limits.name, answer);
            END IF;
        END IF;
        IF answer.code IS NULL THEN
            IF answer.outcome IS NULL THEN
                answer.outcome := 'created';
                answer.state := CASE WHEN held THEN 'held' ELSE 'prepared' END;
                answer.detail := CASE WHEN held THEN 'awaits approval' ELSE 'waiting to be sent' END;
            END IF;
            RETURN answer;
        END IF;
    END IF;
    IF answer.code = 'key_erased' THEN  -- keeping the row could bring back what was erased
        NEW := jsonb_populate_record(NULL::intents, jsonb_build_object('channel', answer.channel));
    END IF;
    NEW.raw := readable_raw(NEW.raw);
    NEW.channel := coalesce(trimmed(left(NEW.channel, 200)), limits.channels[1]);  -- its retention period applies
    PERFORM record_refusal('intents', answer.code, answer.detail, to_jsonb(CASE
        WHEN answer.code IN ('too_large', 'unreadable') OR pg_column_size(NEW) > 71000000 THEN shortened(NEW) ELSE NEW END));
    answer.key := left(answer.key, 2000);
    answer.outcome := 'refused';
    RETURN answer;
END $$;
CREATE OR REPLACE TRIGGER take INSTEAD OF INSERT ON intents FOR EACH ROW EXECUTE FUNCTION take_intent();
