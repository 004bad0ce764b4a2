-- Producers: the limits of a named application, and keys that it owns for a while.

-- The acting producer's row. A token's producer may have none, and then has only its name. A login's must have one,
-- since a restore may have taken the row, and a login needs no daemon that would publish it again.
CREATE OR REPLACE FUNCTION acting_limits() RETURNS producers LANGUAGE plpgsql STABLE AS $$
DECLARE
    producer text := acting_producer();
    limits producers;
BEGIN
    IF producer IS NOT NULL THEN
        SELECT * INTO limits FROM producers WHERE name = producer;
        IF NOT FOUND AND NOT has_table_privilege(session_user, 'events'::regclass, 'INSERT') THEN
            RAISE insufficient_privilege USING MESSAGE = format('the ledger does not know the limits of the producer %s. '
                'Check the section [producers.%1$s], and run `sendledger migrate` or start the daemon', producer);
        END IF;
        limits.name := producer;
    END IF;
    RETURN limits;
END $$;

-- Refuses an email that is outside the producer's limits. A null limit allows everything.
CREATE OR REPLACE FUNCTION check_limits(limits producers, key text, channel text, c contents) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    senders text[];
    address text;
BEGIN
    IF channel <> ALL (limits.channels) THEN
        PERFORM refuse('channel_not_allowed', 'channel', format('the producer %s may not use the channel %s. It may use: %s',
            limits.name, quoted(channel), array_to_string(limits.channels, ', ')));
    ELSIF NOT starts_with(key, normalize(limits.key_prefix)) THEN
        PERFORM refuse('key_not_allowed', 'key',
            format('the keys of the producer %s must start with %s', limits.name, quoted(limits.key_prefix)));
    ELSIF limits.senders IS NULL THEN
        RETURN;
    END IF;
    senders := senders_of(c);
    IF c.sender IS NULL THEN  -- it would go out under the account's own address
        senders := senders || (SELECT bare(sender) FROM channels WHERE name = channel);
    END IF;
    FOREACH address IN ARRAY senders LOOP
        address := bare(address);
        IF NOT EXISTS (SELECT FROM unnest(limits.senders) pattern
                       WHERE address LIKE replace(regexp_replace(bare(pattern), '[%_\\]', '\\\&', 'g'), '*', '%'))
        THEN
            PERFORM refuse('sender_not_allowed', 'sender', format('the producer %s may not send as %s. Its senders are: %s',
                limits.name, quoted(address), array_to_string(limits.senders, ', ')));
        END IF;
    END LOOP;
END $$;

-- A stored key is never used twice, so a key that expires is stored as STEM~1, then STEM~2, and so on.
-- Returns the latest of those if it is younger than `seconds`, and else the next.
CREATE OR REPLACE FUNCTION current_key(stem text, seconds double precision) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    taken bigint := 0;
    taken_at timestamptz;
    taken_by bigint;
    free bigint;
    tried bigint;
    tried_by bigint;
    tried_at timestamptz;
BEGIN
    -- Doubles until it finds a free number, and then halves the gap. By marks, since erasure takes a key's text.
    WHILE free IS DISTINCT FROM taken + 1 LOOP
        tried := coalesce((taken + free) / 2, taken * 2 + 1);
        SELECT s.created_at, s.id INTO tried_at, tried_by FROM keys k JOIN email_states s ON s.id = k.email_id
        WHERE k.mark = (SELECT key_mark(stem || '~' || tried));
        IF FOUND THEN
            taken := tried;
            taken_at := tried_at;
            taken_by := tried_by;
        ELSE
            free := tried;
        END IF;
    END LOOP;
    IF extract(epoch FROM clock_timestamp() - taken_at) < seconds THEN
        -- A key that a restore forgot is as old as its witnessed attempt, and not as its recovery.
        taken_at := least(taken_at, (
            SELECT (attempt.data ->> 'started_at')::timestamptz FROM events first JOIN events attempt USING (email_id)
            WHERE email_id = taken_by AND first.version = 1 AND first.type = 'intent_recovered'
              AND attempt.version = 2 AND attempt.type = 'attempt_recovered'));
    END IF;
    RETURN stem || '~' || CASE WHEN extract(epoch FROM clock_timestamp() - taken_at) < seconds THEN taken ELSE free END;
END $$;

-- The key to store for a row that has `key_seconds`. It has the producer's prefix, and is the producer's alone.
-- `auto` says that the application gave no key, so that `key` is made up, or absent.
CREATE OR REPLACE FUNCTION scoped_key(limits producers, key text, key_seconds text, channel text, c contents)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    prefix text := normalize(limits.key_prefix);
    seconds double precision;
BEGIN
    IF key_seconds <> 'auto' THEN
        seconds := CASE WHEN key_seconds ~ '^[0-9]{1,9}(\.[0-9]{1,9})?$' THEN key_seconds::double precision ELSE 0 END;
        IF seconds = 0 THEN
            PERFORM refuse('bad_key', 'key_seconds', 'key_seconds must be a number above 0, or auto');
        END IF;
    ELSIF limits.same_mail_seconds > 0 THEN
        seconds := limits.same_mail_seconds;
        SELECT 'same-mail/' || left(content_digest(keyed(value, 'same_mail', ''), channel, c), 32) INTO key FROM secret;
    END IF;
    key := concat(prefix, coalesce(key, gen_random_uuid()::text), '~' || limits.name);
    key := clean_key(key);  -- apart, since Postgres would otherwise plan it anew in each transaction
    RETURN CASE WHEN seconds IS NULL THEN key ELSE current_key(key, seconds) END;
END $$;

-- A producer may only cancel. Without a producer, a request takes the right to read mail.
CREATE OR REPLACE FUNCTION check_may_request(producer text, action text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF producer IS NOT NULL AND action IS DISTINCT FROM 'cancel' THEN
        PERFORM refuse('action_not_allowed', 'action', 'a producer may only cancel');
    ELSIF producer IS NULL AND NOT has_table_privilege(
        coalesce(nullif(current_setting('role'), 'none'), session_user), 'contents'::regclass, 'SELECT')
    THEN
        RAISE insufficient_privilege USING MESSAGE = 'a request needs an operator''s login, or that of a named producer';
    END IF;
END $$;
