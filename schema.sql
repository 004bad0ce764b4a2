-- sendledger's schema, as it is today, to read. `sendledger migrate` builds the same from two sources:
--
--   daemon/db/migrations   the tables that hold data, which stand first here
--   daemon/db/sql          projections, views and functions, which `scripts/build-schema` copies below them
--
-- There is no state machine here. That is the fold, in projections/.

CREATE SCHEMA IF NOT EXISTS sendledger;
SET LOCAL search_path = sendledger, pg_temp;

-- The record ----------------------------------------------------------------------------------------

CREATE TABLE installation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    format integer NOT NULL,
    domain text NOT NULL,  -- of every Message-ID, so it never changes
    created_at timestamptz NOT NULL DEFAULT now(),
    -- Which run of which database the daemons last saw, and until when they wait for each other's witnesses.
    incarnation text,
    quiet_until timestamptz NOT NULL DEFAULT '-infinity'
);

-- Keys the digests of keys and addresses, so that one cannot be guessed from an export. No role may read it.
CREATE TABLE secret (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    value bytea NOT NULL
);
INSERT INTO secret (value) VALUES (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));

CREATE SEQUENCE event_ids;
CREATE SEQUENCE email_ids;

CREATE TABLE events (
    id bigint PRIMARY KEY DEFAULT nextval('event_ids'),  -- not commit order: positions are, see seals
    email_id bigint,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    version integer,  -- consecutive within an email; repeats and requests take none
    stream text NOT NULL DEFAULT 'email',
    type text NOT NULL,
    actor text NOT NULL,
    data json NOT NULL,  -- not jsonb, because the stored text is what gets hashed
    was text,  -- the state or delivery that this event left
    became text,  -- and the one that it entered; also conflict, refused and account_waiting
    private_digest bytea,  -- salted, of the note or the other personal data beside this event
    UNIQUE (email_id, version)  -- the fence
);
-- One index for all the rarer events, because each partial index slows every insert.
CREATE INDEX events_by_type ON events (type, id)
    WHERE type NOT IN ('intent_recorded', 'claimed', 'attempt_started', 'attempt_accepted');

-- A key never expires. Erasure takes its text and its salt, and leaves its mark.
CREATE TABLE keys (
    mark uuid PRIMARY KEY,
    email_id bigint NOT NULL UNIQUE,
    content_id bigint,  -- the first draft
    salt uuid,
    erased boolean NOT NULL DEFAULT false,
    key text COLLATE "C",
    producer text
);
CREATE INDEX keys_by_key ON keys (key);
CREATE INDEX keys_by_producer ON keys (producer, email_id) WHERE producer IS NOT NULL;

-- A draft, under the id of the event that brought it. An address is `Name <address>` or bare.
CREATE TABLE contents (
    id bigint PRIMARY KEY,
    email_id bigint NOT NULL,
    follows bigint,
    size integer NOT NULL,
    digest text NOT NULL,
    people text[] COLLATE "C" NOT NULL,  -- recipients, cc and bcc in that order: bare, lower case, each once
    sender text,
    recipients text[] NOT NULL,
    cc text[] NOT NULL,
    bcc text[] NOT NULL,
    reply_to text[] NOT NULL,
    subject text,
    source text,
    headers jsonb,
    attachments jsonb,  -- [{filename, content_type, cid, size, sha256}]
    text_body text,
    html_body text,
    attachment_bytes bytea[],
    -- Of a raw message. The columns above then hold what it shows, and its envelope.
    raw bytea,  -- as it is sent, but for the headers that we add
    raw_digest text,  -- the same when only its date, Message-ID or MIME boundaries differ
    message_id text,  -- its own
    return_path text,  -- the envelope's sender, if one was given
    unconvertible text  -- why a message that is built from those columns would differ from it
);
CREATE INDEX contents_by_person ON contents USING gin (people);
CREATE INDEX contents_by_message_id ON contents USING hash (message_id) WHERE message_id IS NOT NULL;
CREATE INDEX contents_by_source ON contents (left(source, 200) COLLATE "C") WHERE source IS NOT NULL;
ALTER TABLE contents ALTER attachment_bytes SET STORAGE EXTERNAL,
    SET (toast_tuple_target = 4000);  -- so that a usual email, compressed, stays in its row
DO $$ BEGIN
    ALTER TABLE contents ALTER text_body SET COMPRESSION lz4, ALTER html_body SET COMPRESSION lz4,
        ALTER raw SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;  -- the default method is only slower
END $$;

-- A provider's reply or a person's reason, beside its event.
CREATE TABLE notes (
    event_id bigint PRIMARY KEY,
    salt uuid NOT NULL,
    text text NOT NULL,
    label text  -- a request's request_key, or a suppressed address
);

CREATE TABLE refused_inputs (
    event_id bigint PRIMARY KEY,
    salt uuid NOT NULL,
    key text,
    reason text NOT NULL,
    input jsonb NOT NULL
);

-- Postgres's statistics quote sample values, so the tables of personal data keep none.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s ALTER %I SET STATISTICS 0', attrelid::regclass, attname) FROM pg_attribute
        WHERE attrelid = ANY ('{contents,notes,refused_inputs}'::regclass[]) AND attnum > 0
          AND atttypid <> ALL ('{bigint,integer}'::regtype[])
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
ALTER INDEX contents_by_source ALTER 1 SET STATISTICS 0;
-- Keys keep their statistics. The sample is small, because each erasure takes it again.
ALTER TABLE keys ALTER mark SET STATISTICS 10, ALTER email_id SET STATISTICS 10, ALTER content_id SET STATISTICS 10,
    ALTER salt SET STATISTICS 10, ALTER erased SET STATISTICS 10, ALTER key SET STATISTICS 10,
    ALTER producer SET STATISTICS 10;

-- Every writer of events lists them here in the same statement, and the sealer drains the list.
CREATE TABLE unsealed (
    first_event_id bigint PRIMARY KEY,
    event_ids bigint[] NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- Gapless positions, from 1: event_ids[n] has position first_position + n - 1.
CREATE TABLE seals (
    first_position bigint PRIMARY KEY,
    least_event_id bigint NOT NULL,
    greatest_event_id bigint NOT NULL,
    sealed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    event_ids bigint[] NOT NULL,
    leaves bytea NOT NULL  -- 32 bytes for each
);
CREATE INDEX seals_by_event ON seals (greatest_event_id, least_event_id);
ALTER TABLE seals ALTER event_ids SET STORAGE EXTERNAL, ALTER leaves SET STORAGE EXTERNAL;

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

-- What a daemon passes to append(): an email's next row, and the events that fold to it.
CREATE TYPE decision AS (
    place integer, expected integer, expected_at timestamptz,
    needs text,  -- if it starts an attempt: the scopes not to be paused and the addresses not to be suppressed
    id bigint, version integer, state text, queue text, due_at timestamptz, deadline timestamptz, owner text,
    detail text, next_step text, attempts integer, claimed_at timestamptz, updated_at timestamptz, content_id bigint,
    digest text, provider_ref text, reply_version integer, delivery text, folded text,
    continues bigint, places integer[], refused integer[], suppressed integer[], refused_by_fallback text,
    review text, review_at timestamptz, hits integer, on_unknown text
);
CREATE TYPE decided_event AS (
    place integer, email_id bigint, at timestamptz, note text, salt uuid,
    version integer, type text, data json, was text, became text
);

CREATE FUNCTION forbid_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE insufficient_privilege USING MESSAGE = format('%s on sendledger.%s is not allowed', TG_OP, TG_TABLE_NAME);
END $$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON events EXECUTE FUNCTION forbid_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON seals EXECUTE FUNCTION forbid_change();
CREATE TRIGGER never_expire BEFORE DELETE OR TRUNCATE ON keys EXECUTE FUNCTION forbid_change();
CREATE TRIGGER immutable BEFORE UPDATE OR TRUNCATE ON contents EXECUTE FUNCTION forbid_change();
CREATE TRIGGER immutable BEFORE UPDATE OR TRUNCATE ON notes EXECUTE FUNCTION forbid_change();
CREATE TRIGGER immutable BEFORE UPDATE OR TRUNCATE ON refused_inputs EXECUTE FUNCTION forbid_change();

-- Coordination --------------------------------------------------------------------------------------

CREATE TABLE channels (
    name text PRIMARY KEY,
    approval boolean NOT NULL,
    account text,  -- as last published, so that a pause can follow a new name
    fallback_account text,
    sender text  -- the account's
);

-- The limits of [producers.NAME], as last published. Null allows everything.
CREATE TABLE producers (
    name text PRIMARY KEY,
    channels text[],  -- the first is its default
    senders text[],
    key_prefix text,
    same_mail_seconds double precision NOT NULL
);

-- One lease covers all of a daemon's claims and duties.
CREATE TABLE daemons (
    name text PRIMARY KEY,
    started_at timestamptz NOT NULL DEFAULT now(),
    lease_until timestamptz NOT NULL,
    channels text[] NOT NULL,
    -- What it says about itself, so that `status` and the other daemons can see it.
    queues text[],  -- those that it serves; null until it has reported
    troubles json NOT NULL DEFAULT '[]',
    reported_at timestamptz,
    -- `sendledger reload` raises reloads_asked. The daemon answers by raising reloads_answered to match.
    reloads_asked integer NOT NULL DEFAULT 0,
    reloads_answered integer NOT NULL DEFAULT 0,
    reload_refusal text
);

-- Jobs that one daemon does for all, such as sealing, or sweeping one mailbox.
CREATE TABLE duties (
    name text PRIMARY KEY,
    daemon text NOT NULL
);

CREATE TABLE accounts (
    name text PRIMARY KEY,
    waiting_since timestamptz,
    cause text,
    next_slot_at timestamptz NOT NULL DEFAULT now(),
    reported_by text,  -- the daemon that found it at fault
    held_until timestamptz,  -- no daemon sends through it before then
    refused_email_id bigint  -- an email whose notes have the server's words about the trouble
);

CREATE TABLE budget_spent (
    account text,
    minute timestamptz,
    emails integer NOT NULL,
    recipients integer NOT NULL DEFAULT 0,  -- outside the sender's domain
    channel text NOT NULL DEFAULT '',  -- if it has a reservation
    PRIMARY KEY (account, minute, channel)
);

-- The retention period in force for each channel, and a shorter one that waits. The channel '' is all others.
CREATE TABLE retention_periods (
    channel text PRIMARY KEY,
    days double precision,  -- null: for ever
    is_own boolean NOT NULL DEFAULT false,
    next_days double precision,
    next_at timestamptz,
    emails_now bigint NOT NULL DEFAULT 0,  -- that next_days would have erased when it was set
    emails_then bigint NOT NULL DEFAULT 0  -- and will erase at next_at
);

-- Where a mailbox stood at a time, so that a scan can start just before an attempt.
CREATE TABLE watermarks (
    account text,
    taken_at timestamptz,
    value text NOT NULL,
    PRIMARY KEY (account, taken_at)
);

-- How far a reader has come: a bounce folder, a webhook's receiver.
CREATE TABLE cursors (
    name text PRIMARY KEY,
    value text NOT NULL
);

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

-- Who may use the page and the API. A token is 256 random bits, so a plain hash of it cannot be reversed.
CREATE TABLE tokens (
    hash bytea PRIMARY KEY,
    name text NOT NULL,  -- the actor in the ledger
    role text NOT NULL CHECK (role IN ('producer', 'operator', 'auditor')),
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz,
    producer text CHECK (producer IS NULL OR role = 'producer')
);
CREATE UNIQUE INDEX tokens_in_use ON tokens (name) WHERE revoked_at IS NULL;

-- A browser's cookie stands for a token, so that the token itself is not kept there.
CREATE TABLE web_sessions (
    hash bytea PRIMARY KEY,
    token_hash bytea NOT NULL REFERENCES tokens,
    expires_at timestamptz NOT NULL
);

-- What came of each form that the page took in the last hour. `hash` is that of the form's ticket.
-- `result` is null while the form is being acted on, and is encrypted with the ticket, which is not stored.
CREATE TABLE web_forms (
    hash bytea PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    result bytea
);

-- Whether the ledger may have forgotten sends that no witness knows of.
CREATE TABLE continuity (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    incarnation text,  -- the run of the database that was last noted here
    lineage text,
    alive_at timestamptz,  -- a daemon trusted the ledger then, so any forgotten send is later
    restarted_at timestamptz,  -- set until the mailboxes have been searched for forgotten sends
    moved boolean NOT NULL DEFAULT false,  -- that restart was a failover, or the loading of a backup
    vouched boolean NOT NULL DEFAULT false,  -- a witness that reaches back to alive_at has been checked since
    sign text,  -- any other reason to think that the ledger was restored
    restored_at timestamptz  -- when the ledger was last trusted again after signs of a restore
);
INSERT INTO continuity DEFAULT VALUES;

-- Copies in a mailbox whose marks the ledger did not know. Each is another installation's, or is of an email that
-- a restore made the ledger forget. Only its key can tell which, by being inserted again.
CREATE TABLE stray_copies (
    mark uuid PRIMARY KEY,
    account text NOT NULL,
    since timestamptz NOT NULL,  -- where the search began
    expected boolean NOT NULL DEFAULT false,  -- `sendledger recover` has run since, so a person knows of the restore
    claimed boolean NOT NULL DEFAULT false  -- its key came again, and a sender is about to send it
);
CREATE INDEX stray_copies_claimed ON stray_copies (mark) WHERE claimed;

-- The rest is copied from daemon/db/sql. =========================================================

-- Projections: the tables that `sendledger replay --rebuild` can make again.

CREATE TABLE IF NOT EXISTS email_states (
    id bigint PRIMARY KEY,
    created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL,
    due_at timestamptz,
    deadline timestamptz,
    claimed_at timestamptz,
    content_id bigint,
    version integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    reply_version integer,
    channel text NOT NULL,
    state text COLLATE "C" NOT NULL,
    queue text COLLATE "C",  -- channel:NAME, repeat:ACCOUNT, sweep:ACCOUNT or claimed
    owner text,
    delivery text,
    provider_ref text COLLATE "C",
    digest text,
    detail text NOT NULL,
    next_step text NOT NULL,
    folded text,  -- the whole state, for Python. Null at version 1 and in a claim: the events stand for it
    continues bigint,  -- of a continuation: the email that the producer inserted
    -- Recipients by their places in the content, from 0: those whom it carries (null: all), and those left out.
    places integer[],
    refused integer[],
    suppressed integer[],
    refused_by_fallback text,
    review text,  -- why it is in review
    review_at timestamptz,
    hits integer,
    on_unknown text  -- in review: the policy of its attempt
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS email_states_due ON email_states (queue, due_at, id) WHERE queue IS NOT NULL;
CREATE INDEX IF NOT EXISTS email_states_by_deadline ON email_states (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX IF NOT EXISTS email_states_by_ref ON email_states (provider_ref) WHERE provider_ref IS NOT NULL;
CREATE INDEX IF NOT EXISTS email_states_by_delivery ON email_states (delivery, id) WHERE delivery IS NOT NULL;
CREATE INDEX IF NOT EXISTS email_states_by_family ON email_states (continues) WHERE continues IS NOT NULL;
CREATE INDEX IF NOT EXISTS email_states_by_state ON email_states (state, id)
    WHERE state NOT IN ('prepared', 'claimed', 'sending', 'accepted');

CREATE TABLE IF NOT EXISTS request_states (
    id bigint PRIMARY KEY,  -- of the requested event
    email_id bigint NOT NULL,
    request_mark uuid UNIQUE,
    verdict text,  -- granted or refused; null while it waits
    detail text,
    answered_at timestamptz
);
CREATE INDEX IF NOT EXISTS request_states_waiting ON request_states (email_id, id) WHERE verdict IS NULL;

CREATE TABLE IF NOT EXISTS paused (
    scope text PRIMARY KEY,
    event_id bigint
);

CREATE TABLE IF NOT EXISTS suppressed (
    address_mark uuid PRIMARY KEY,
    event_id bigint
);

-- The sealed events that someone outside may be waiting for.
CREATE TABLE IF NOT EXISTS notices (
    position bigint PRIMARY KEY,
    event_id bigint NOT NULL
);

-- The sealed events' `became` and `was`, counted by the hour in UTC.
CREATE TABLE IF NOT EXISTS tallies (
    hour timestamptz,
    name text,
    entered bigint NOT NULL,
    departed bigint NOT NULL,
    PRIMARY KEY (hour, name)
);

-- Privacy: what an auditor sees of a key, and what Postgres's statistics keep of it.

-- The key with each address in it replaced, also a URL-encoded or escaped one. All that stands around the @ goes,
-- up to the next separator. After changing this, reindex keys_by_masked_key.
CREATE OR REPLACE FUNCTION masked(key text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN regexp_replace(key COLLATE "C",
        '("[^"]*"|[^/:\s])+(@|\uff20|%(25)*40|\\u0040|&#0*64;|&#x0*40;|&commat;)[^/:\s]+', '[address]', 'gi');

CREATE INDEX IF NOT EXISTS keys_by_masked_key ON keys ((masked(key) COLLATE "C"));
ALTER INDEX keys_by_masked_key ALTER 1 SET STATISTICS 10;

CREATE OR REPLACE FUNCTION reads_mail() RETURNS boolean LANGUAGE sql STABLE PARALLEL SAFE
    RETURN has_table_privilege('contents'::regclass, 'SELECT');

-- The same, but declared immutable so that Postgres decides it while planning, and can then use the index on
-- the key or on the masked key. A prepared plan may outlive a change of role, so check reads_mail() as well.
CREATE OR REPLACE FUNCTION planned_to_read_mail() RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN reads_mail();

-- Statistics quote sample values. The other personal data has none, but a lookup by key needs them for a good
-- plan, so the sample is taken again after each erasure.
CREATE OR REPLACE FUNCTION resample_keys() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp AS $$ BEGIN
    LOCK keys IN SHARE UPDATE EXCLUSIVE MODE;  -- waits for a sample that was begun before the erasure
    IF EXISTS (SELECT FROM pg_stats WHERE schemaname = 'sendledger' AND tablename = 'keys') THEN
        ANALYZE keys;
    END IF;
END $$;
SELECT resample_keys();  -- for the index above, and for the keys that format 1 erased

-- Views: the public interface.

CREATE OR REPLACE FUNCTION hex(mark uuid) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN encode(uuid_send(mark), 'hex');

CREATE OR REPLACE FUNCTION is_outcome(became text) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN became IN ('held', 'review', 'accepted', 'partial', 'rejected', 'cancelled', 'expired',
                      'delayed', 'delivered', 'bounced', 'complained');

CREATE OR REPLACE FUNCTION is_notice(type text, became text) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN coalesce(is_outcome(became), false)
        OR type IN ('intent_conflicted', 'refused', 'account_waiting', 'account_resumed', 'paused', 'resumed',
                    'suppressed', 'suppression_lifted', 'erased', 'traces_erased', 'revised', 'stop_noted');

-- The login's producer, or that of the token for which the daemon speaks. Null: there are no limits.
CREATE OR REPLACE FUNCTION acting_producer() RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp AS $$ BEGIN
    IF has_table_privilege(session_user, 'events'::regclass, 'INSERT') THEN
        RETURN nullif(current_setting('sendledger.producer', true), '');
    END IF;
    -- A login is bound by its name, if `sendledger connect` made it, or by a role. No restore of the ledger undoes either.
    IF session_user ~ '._sl[0-9a-f]{6}$' AND NOT has_table_privilege(session_user, 'events'::regclass, 'SELECT') THEN
        RETURN left(session_user, -9);
    END IF;
    RETURN (SELECT substr(rolname, length('sendledger_producer:') + 1) FROM pg_roles  -- with two such roles it fails
            WHERE rolname > 'sendledger_producer:' AND rolname < 'sendledger_producer;'
              AND pg_has_role(session_user, oid, 'MEMBER'));
END $$;

-- To insert into. Selecting gives no rows, so that a producer reads no mail.
CREATE OR REPLACE VIEW intents AS
SELECT NULL::text AS key, NULL::text AS channel, NULL::text AS sender, NULL::text AS recipients,
       NULL::text AS cc, NULL::text AS bcc, NULL::text AS reply_to, NULL::text AS subject,
       NULL::text AS text_body, NULL::text AS html_body, NULL::text AS attachments, NULL::text AS headers,
       NULL::text AS send_at, NULL::text AS expires_at, NULL::text AS source, NULL::text AS follows,
       NULL::bigint AS id, NULL::text AS outcome, NULL::text AS state, NULL::text AS detail,
       NULL::text AS code, NULL::text AS field, NULL::text AS key_seconds, NULL::text AS raw
WHERE false;

-- An auditor gets the key without the addresses in it.
CREATE OR REPLACE VIEW emails AS
SELECT s.id, CASE WHEN planned_to_read_mail() THEN k.key ELSE masked(k.key) COLLATE "C" END AS key, s.channel, s.state,
       s.detail || CASE WHEN s.state IN ('prepared', 'review', 'partial', 'rejected') AND n.text <> ''
                        THEN ' (' || n.text || ')' ELSE '' END AS detail,
       s.attempts, s.claimed_at,
       coalesce((SELECT c.message_id FROM contents c WHERE c.id = s.content_id AND (SELECT reads_mail())),
                '<' || hex(k.mark) || '@' || (SELECT domain FROM installation) || '>') AS message_id,
       s.provider_ref, s.digest, s.delivery, s.next_step, s.version, hex(k.mark) AS mark,
       n.text AS reply, s.created_at, s.updated_at, s.continues, k.producer
FROM email_states s
LEFT JOIN keys k ON k.email_id = s.id AND (NOT planned_to_read_mail() OR (SELECT reads_mail()))
LEFT JOIN events e ON e.email_id = s.id AND e.version = s.reply_version
-- A reply may quote the mail, so it shows only to those who may read mail.
LEFT JOIN notes n ON n.event_id = e.id AND (SELECT reads_mail());

CREATE OR REPLACE VIEW drafts AS
SELECT c.id, c.email_id, c.digest, c.sender, array_to_string(c.recipients, ', ') AS recipients,
       array_to_string(c.cc, ', ') AS cc, array_to_string(c.bcc, ', ') AS bcc,
       array_to_string(c.reply_to, ', ') AS reply_to, c.subject, c.text_body, c.html_body, c.attachments,
       c.headers, c.source, c.raw
FROM contents c;

CREATE OR REPLACE VIEW reviews AS
SELECT e.id, e.key, e.channel, s.review AS reason, e.detail, e.next_step, s.review_at AS since, s.hits,
       s.on_unknown, e.attempts, e.version, e.digest, e.message_id,
       d.sender, d.recipients, d.cc, d.bcc, d.subject, d.source
FROM emails e JOIN email_states s USING (id) LEFT JOIN drafts d ON d.id = s.content_id
WHERE s.state = 'review';

CREATE OR REPLACE VIEW approvals AS
SELECT e.id, e.key, e.channel, e.updated_at AS since, e.version, e.digest, d.sender, d.recipients, d.cc, d.bcc,
       d.reply_to, d.subject, d.text_body, d.html_body, d.attachments, d.headers, d.source
FROM emails e JOIN email_states s USING (id) LEFT JOIN drafts d ON d.id = s.content_id
WHERE s.state = 'held';

CREATE OR REPLACE VIEW conflicts AS
SELECT e.id, e.at, e.email_id, k.key, d.digest, d.subject, d.source, k.producer
FROM events e JOIN keys k USING (email_id) LEFT JOIN drafts d ON d.id = e.id
WHERE e.type = 'intent_conflicted';

CREATE OR REPLACE VIEW refusals AS
SELECT e.id, e.at, r.key, r.input ->> 'channel' AS channel, e.data ->> 'cause' AS cause,
       coalesce(r.reason, 'erased') AS reason, r.input ->> 'recipients' AS recipients,
       r.input ->> 'subject' AS subject, r.input ->> 'source' AS source, r.input, e.actor,
       e.data ->> 'producer' AS producer
FROM events e LEFT JOIN refused_inputs r ON r.event_id = e.id
WHERE e.type = 'refused' AND e.data ->> 'view' = 'intents';

-- To select from, and to insert into with action add (the default) or lift.
CREATE OR REPLACE VIEW suppressions AS
SELECT n.label AS address, 'add' AS action, n.text AS reason, e.actor, e.data ->> 'cause' AS cause, e.at,
       hex(s.address_mark) AS address_mark, NULL::text AS outcome, NULL::text AS detail
FROM suppressed s JOIN events e ON e.id = s.event_id LEFT JOIN notes n ON n.event_id = e.id;

CREATE OR REPLACE VIEW pauses AS
SELECT p.scope, e.at, e.actor, n.text AS reason
FROM paused p JOIN events e ON e.id = p.event_id LEFT JOIN notes n ON n.event_id = e.id;

-- Emails by state and by delivery, and how many conflicts and refusals there ever were. Exact, and quick.
CREATE OR REPLACE VIEW totals AS
SELECT name, sum(change)::bigint AS count
FROM (
    SELECT name, entered - departed AS change FROM tallies
    UNION ALL
    SELECT move.*
    FROM unsealed u, unnest(u.event_ids) i,
         LATERAL (SELECT was, became FROM events WHERE id = i OFFSET 0) e,
         LATERAL (VALUES (e.became, 1), (e.was, -1)) move (name, change)
    WHERE move.name IS NOT NULL
) changes
GROUP BY name;

-- Outcomes: what became of each email, and of each of its recipients.

-- Who has each email, and who is still to get it. Every recipient is carried by the email or by one continuation.
CREATE OR REPLACE VIEW recipients AS
SELECT first.id AS email_id, (person.n - 1)::integer AS place, person.address::text COLLATE "default" AS address,
       CASE WHEN person.n - 1 = ANY (s.refused) OR s.state = 'rejected' THEN 'refused'
            WHEN person.n - 1 = ANY (s.suppressed) THEN 'suppressed'
            WHEN s.state IN ('accepted', 'partial') THEN 'sent'
            WHEN s.state IN ('held', 'prepared', 'claimed', 'sending') THEN 'waiting'
            WHEN s.state = 'cancelled' AND EXISTS (SELECT FROM events WHERE email_id = s.id AND type = 'cancelled'
                                                   AND data ->> 'may_have_been_sent' = 'true') THEN 'unknown'
            ELSE s.state END COLLATE "default" AS status,
       s.id AS carried_by
FROM email_states first
JOIN contents c ON c.id = first.content_id
CROSS JOIN LATERAL (
    SELECT * FROM email_states WHERE id = first.id UNION ALL SELECT * FROM email_states WHERE continues = first.id) s
JOIN LATERAL unnest(c.people) WITH ORDINALITY person (address, n) ON s.places IS NULL OR person.n - 1 = ANY (s.places)
WHERE first.continues IS NULL;

-- Positions are given after the commit, so a poller that remembers the last one it saw misses nothing.
-- A producer gets only its own rows. The text of the others is null too, or a condition that fails could quote it.
CREATE OR REPLACE VIEW outcomes AS
SELECT n.position, e.at, m.id,
       CASE WHEN k.producer = reader.producer THEN k.key WHEN this.is_visible THEN m.key END AS key,
       CASE WHEN this.is_visible THEN m.channel END AS channel,
       CASE WHEN NOT this.is_visible THEN NULL WHEN e.type = 'delivery_reported' THEN m.state ELSE e.became END AS state,
       CASE WHEN this.is_visible AND e.type = 'delivery_reported' THEN e.became END AS delivery,
       CASE WHEN NOT this.is_visible THEN NULL WHEN e.type = 'delivery_reported' OR e.became = m.state THEN m.detail
            ELSE 'it is now ' || m.state END AS detail,
       s.continues,
       -- As of now, over the email and its continuations. Addresses show only to those who may read mail.
       (SELECT string_agg(address, ', ' ORDER BY place) FROM recipients
        WHERE email_id = coalesce(s.continues, s.id) AND status = 'sent' AND reader.reads_mail) AS sent_to,
       (SELECT string_agg(address, ', ' ORDER BY place) FROM recipients
        WHERE email_id = coalesce(s.continues, s.id) AND status IN ('waiting', 'unknown', 'review')
          AND reader.reads_mail) AS still_to,
       CASE WHEN this.is_visible THEN k.producer END AS producer
FROM notices n JOIN events e ON e.id = n.event_id JOIN emails m ON m.id = e.email_id
JOIN email_states s ON s.id = e.email_id JOIN keys k ON k.email_id = e.email_id,
LATERAL (SELECT has_table_privilege('contents'::regclass, 'SELECT') AS reads_mail, (SELECT acting_producer()) AS producer) reader,
LATERAL (SELECT coalesce(k.producer = reader.producer, false)
                OR (SELECT has_table_privilege('events'::regclass, 'SELECT')) AS is_visible) this
WHERE is_outcome(e.became) AND this.is_visible;

-- The position after which a poller goes on, given the last one that it read and when it read it. That is the same
-- position, unless a restore has given it out again since. Then it is the last one that both histories share.
CREATE OR REPLACE FUNCTION resume_after(last_position bigint, as_of timestamptz) RETURNS bigint
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp AS $$ BEGIN
    RETURN CASE WHEN as_of IS NULL THEN coalesce(last_position, 0) ELSE least(last_position, coalesce((
        SELECT first_position + cardinality(event_ids) - 1 FROM seals
        WHERE first_position <= last_position AND sealed_at <= as_of ORDER BY first_position DESC LIMIT 1), 0)) END;
END $$;

-- Why each waiting account waits, in the server's own words. They may quote an address, and are erased with their email.
CREATE OR REPLACE VIEW account_replies AS
SELECT a.name, (SELECT n.text FROM events e JOIN notes n ON n.event_id = e.id
                WHERE e.email_id = a.refused_email_id AND e.type IN ('not_accepted', 'attempt_unknown')
                  AND coalesce(e.data ->> 'account', a.name) = a.name
                ORDER BY e.version DESC LIMIT 1) AS reply
FROM accounts a WHERE a.cause IS NOT NULL;

-- Reading input as people fill it in: what all kinds of column share.

-- `code` is a fixed word, and `field` the column at fault. `reason` may quote the input, so it is never logged.
CREATE OR REPLACE FUNCTION refuse(code text, field text, reason text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    RAISE EXCEPTION USING ERRCODE = 'SL001', MESSAGE = code, COLUMN = split_part(field, ':', 1), DETAIL = reason;
END $$;

CREATE OR REPLACE FUNCTION quoted(value text) RETURNS text LANGUAGE sql STABLE
    RETURN to_json(left(value, 120))::text;

CREATE OR REPLACE FUNCTION is_plain(value text) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN octet_length(value) = length(value);

-- Without the blanks and invisible marks that pasting leaves at the ends. Empty is absent.
CREATE OR REPLACE FUNCTION trimmed(value text) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$ BEGIN
    IF ascii(value) BETWEEN 33 AND 126 AND ascii(right(value, 1)) BETWEEN 33 AND 126 THEN
        RETURN value;
    END IF;
    RETURN nullif(btrim(value, E' \t\r\n\u00a0\u200b\u200e\u200f\u202a\u202c\u202f\u3000\ufeff'), '');
END $$;

CREATE OR REPLACE FUNCTION one_line(value text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN trimmed(regexp_replace(value, '[\u0001-\u001f\u007f\u0085\u2028\u2029]+', ' ', 'g'));

CREATE OR REPLACE FUNCTION unless_blank(value text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ascii(value) > 32 OR left(value, 64) ~ '\S' OR value ~ '\S' THEN value END;

CREATE OR REPLACE FUNCTION keyed(secret bytea, kind text, value text) RETURNS uuid LANGUAGE sql STABLE
    RETURN encode(substr(sha256(secret || convert_to(kind || ':' || value, 'UTF8')), 1, 16), 'hex')::uuid;

CREATE OR REPLACE FUNCTION salted(salt uuid, value text) RETURNS bytea LANGUAGE sql STABLE
    RETURN sha256(uuid_send(salt) || convert_to(value, 'UTF8'));

CREATE OR REPLACE FUNCTION read_json(field text, raw text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    why text;
BEGIN
    RETURN raw::jsonb;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    GET STACKED DIAGNOSTICS why = PG_EXCEPTION_DETAIL;
    PERFORM refuse('bad_json', field,
        format('%s is not valid JSON: %s', field, left(coalesce(nullif(why, ''), SQLERRM), 200)));
END $$;

-- A JSON array or object, or the array literal that n8n makes of an array, as a JSON array.
CREATE OR REPLACE FUNCTION read_array(field text, raw text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    items jsonb;
BEGIN
    IF left(raw, 1) <> '{' OR left(raw, 200) ~ '^\{\s*"\w+"\s*:' THEN
        items := read_json(field, raw);
        RETURN CASE jsonb_typeof(items) WHEN 'array' THEN items ELSE jsonb_build_array(items) END;
    END IF;
    BEGIN
        items := to_jsonb(raw::text[]);
    EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
        PERFORM refuse('bad_json', field, field || ' is neither valid JSON nor a Postgres array');
    END;
    RETURN (SELECT coalesce(jsonb_agg(CASE WHEN left(item, 2) = '{"' THEN read_json(field, item)
                                           ELSE to_jsonb(item) END ORDER BY n), '[]')
            FROM jsonb_array_elements_text(items) WITH ORDINALITY e (item, n));
END $$;

-- Reading keys, and refusing those that look like an unfilled template.

CREATE OR REPLACE FUNCTION clean_key(key text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN is_plain(key) THEN trimmed(key) ELSE normalize(trimmed(key)) END;

-- The mark that a key has, or would get. A part of a split message has a mark that begins like its stem's.
CREATE OR REPLACE FUNCTION key_mark(key text) RETURNS uuid
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    secret_value bytea := (SELECT value FROM secret);
    cleaned text := clean_key(key);
    of_part uuid;
BEGIN
    IF stem_of(cleaned) IS NOT NULL THEN
        of_part := part_mark(secret_value, keyed(secret_value, 'key', stem_of(cleaned)), cleaned);
        IF EXISTS (SELECT FROM keys WHERE mark = of_part) THEN
            RETURN of_part;
        END IF;
    END IF;
    RETURN keyed(secret_value, 'key', cleaned);
END $$;

-- Whether a part of a key is what people write in a template: words, numbers and UUIDs, or anything that ends
-- in a word. A random id, such as a base64url one, is not, and may well begin or end with a dash.
CREATE OR REPLACE FUNCTION is_worded(part text) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN part ~ '[-_](?:[A-Z]?[a-z]{5,}|\d{4,})[-_]+$' OR NOT EXISTS (
        SELECT FROM regexp_split_to_table(
            regexp_replace(part, '[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}', '', 'gi'), '[^A-Za-z0-9]+') word
        WHERE word !~ '^([a-z]*|[A-Z]{1,8}|[A-Z]?[a-z]{2,}([A-Z][a-z]{2,})*)\d*$');

-- Why a key looks like a template with a value missing beside a separator, if it does.
CREATE OR REPLACE FUNCTION gap_in(key text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
    IF key ~ '(^|[^A-Za-z0-9])(undefined($|[^A-Za-z0-9@])|(null|NULL|NaN|None)($|[^A-Za-z0-9@.]))' THEN
        RETURN 'it holds undefined, null or the like';
    ELSIF key !~ '://.|<.*@.*>$' AND key ~ '^[-_/:]|[-_/:#|.]$|[-_/:]{2}' THEN
        IF key ~ '^[/:]|(^|[^A-Za-z0-9])([a-z]+|\d+)//[a-z]+($|[^A-Za-z0-9])|^[^0-9]*[a-z]{2}--[a-z]{2}[^0-9]*$'
            OR key ~ '[/:#|.]$' AND is_worded(substring(key FROM '([^/:]*).$'))
            OR EXISTS (SELECT FROM regexp_split_to_table(key, '[/:]') part
                       WHERE part ~ '^[-_]|[-_]$' AND part !~ '@|^-\d+$|^_+[A-Za-z].*[^-_]$' AND is_worded(part))
        THEN
            RETURN 'a value seems to be missing beside a separator';
        END IF;
    END IF;
    RETURN NULL;
END $$;

-- The key with a stand-in for whatever may be a random id: 16 or more letters, digits, - and _ that do not read
-- as words. Such an id can hold dashes anywhere, and even a short word. Reading as words takes their usual
-- capitals, and no letters side by side that are hard to pronounce.
CREATE OR REPLACE FUNCTION without_random_ids(key text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    consonant CONSTANT text := '[b-df-hj-np-tv-xz]';
    unpronounceable CONSTANT text := format(
        '%1$s{5}|[aeiouy]{4}|[jvz]%1$s|%1$s[jqx]|q[^u]|[hwx]h|[hx]s|[bdfkm]h|(^|[^a-z])%1$s{4}($|[^a-z])|'
        '(?!bb|cc|dd|ff|gg|mm|pp|mp|mb|ck|dg|gn|xp|xc|wn|pd|dm|bm|db|tm)[bcdfghkmptwx][bcdfgkmnpvwz]', consonant);
    run text;
    words text;
BEGIN
    FOR run IN SELECT m[1] FROM regexp_matches(key, '[A-Za-z0-9_-]{16,}', 'g') m LOOP
        CONTINUE WHEN run ~ 'undefined|[-_](null|None)$';
        words := regexp_replace(run, '[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}', '0', 'gi') || '-';
        IF words !~ '^[-_]*((\d+|[A-Z]{2,4}|[A-Z]?[a-z]{2,}([A-Z][a-z]{4,})?)[-_]+)+$' OR words ~* unpronounceable THEN
            key := replace(key, run, 'r4Nd');
        END IF;
    END LOOP;
    RETURN key;
END $$;

CREATE OR REPLACE FUNCTION read_key(field text, raw text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    key text;
    gap text;
BEGIN
    IF octet_length(raw) > 1000 THEN
        PERFORM refuse('too_large', field, field || ' is longer than 1,000 bytes');
    END IF;
    key := clean_key(raw);
    IF key IS NULL THEN
        PERFORM refuse('no_key', field, field || ' is missing. Name the business action, as in signup-184/welcome');
    ELSIF key ~ '^[A-Za-z0-9]+([-_/:.@][A-Za-z0-9]+)*$' AND key !~ 'undefined|null|NULL|NaN|None' THEN
        RETURN key;
    ELSIF key ~ '[\u0001-\u001f\u007f]' THEN
        PERFORM refuse('bad_key', field, field || ' holds a line break or a control character');
    ELSIF key ~ '\[object \w+\]|\{\{|\}\}|\$\{' THEN
        gap := 'it holds a placeholder';
    ELSIF gap_in(key) IS NOT NULL THEN
        gap := gap_in(without_random_ids(key));
    END IF;
    IF gap IS NOT NULL THEN
        PERFORM refuse('template_key', field, format('%s %s looks like an unfilled template: %s', field, quoted(key), gap));
    END IF;
    RETURN key;
END $$;

-- Reading addresses and lists of people.

-- The xn-- labels of an address's domain in their own script (RFC 3492). A malformed one stays as it is.
CREATE OR REPLACE FUNCTION without_punycode(address text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    labels text[] := string_to_array(split_part(address, '@', 2), '.');
    parts text[];
    digit integer; code integer; place integer; start integer; weight integer;
    bias integer; k integer; threshold integer; delta integer;
BEGIN
    FOR n IN 1 .. cardinality(labels) LOOP
        parts := regexp_match(labels[n], '^xn--(?:(.*)-)?([a-z0-9]+)$');
        CONTINUE WHEN parts IS NULL;
        labels[n] := coalesce(parts[1], '');
        SELECT 128, 0, 0, 1, 72, 36 INTO code, place, start, weight, bias, k;
        FOR digit IN SELECT strpos('abcdefghijklmnopqrstuvwxyz0123456789', c) - 1 FROM string_to_table(parts[2], NULL) c
        LOOP
            place := place + digit * weight;
            threshold := least(26, greatest(1, k - bias));
            IF digit >= threshold THEN
                weight := weight * (36 - threshold);
                k := k + 36;
                CONTINUE;
            END IF;
            delta := (place - start) / CASE code + start WHEN 128 THEN 700 ELSE 2 END;
            delta := delta + delta / (length(labels[n]) + 1);
            bias := 0;
            WHILE delta > 455 LOOP
                delta := delta / 35;
                bias := bias + 36;
            END LOOP;
            bias := bias + 36 * delta / (delta + 38);
            code := code + place / (length(labels[n]) + 1);
            place := place % (length(labels[n]) + 1) + 1;
            labels[n] := overlay(labels[n] PLACING chr(code) FROM place FOR 0);
            SELECT place, 1, 36 INTO start, weight, k;
        END LOOP;
        IF k <> 36 THEN
            RETURN address;
        END IF;
    END LOOP;
    RETURN split_part(address, '@', 1) || '@' || array_to_string(labels, '.');
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN address;
END $$;

-- The spelling in which addresses are compared.
CREATE OR REPLACE FUNCTION bare(entry text) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    address text := lower(rtrim(split_part(entry, '<', -1), '>') COLLATE "default");
BEGIN
    RETURN CASE WHEN strpos(address, 'xn--') > 0 THEN without_punycode(address) ELSE address END;
END $$;

CREATE OR REPLACE FUNCTION address_mark(address text) RETURNS uuid
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp
    RETURN (SELECT keyed(value, 'address', bare(normalize(trimmed(address)))) FROM secret);

-- Valid and normalised as it stands, and quick to recognise.
CREATE OR REPLACE FUNCTION is_usual(address text) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN octet_length(address) <= 64 AND is_plain(address)
        AND address ~ '^[\w+-]+(\.[\w+-]+)*@[a-z0-9]+([.-][a-z0-9]+)*\.[a-z]+$';

-- One person, as `Name <address>` or bare. `name` is given where the input had it apart.
-- daemon/message/people.py has the rule of this function and of read_list in Python, and a test compares the two.
CREATE OR REPLACE FUNCTION read_address(field text, raw text, name text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    address text := trimmed(raw);
    tail text;
    parts text[];
    atom CONSTANT text := '[A-Za-z0-9!#$%&''*+/=?^_`{|}~\u00a1-\U0010ffff-]+';
    in_quotes CONSTANT text := '"(?:[ !#-;=?A-\[\]-~]|\\["\\])+"';
    label CONSTANT text := '[A-Za-z0-9\u00a1-\U0010ffff-]+';
BEGIN
    IF octet_length(address) > 1000 OR octet_length(name) > 1000 THEN
        PERFORM refuse('too_large', field, field || ' has an entry longer than 1,000 bytes');
    ELSIF right(address, 1) = '>' AND strpos(address, '<') > 0 THEN
        tail := split_part(address, '<', -1);
        name := trimmed(left(address, -length(tail) - 1));
        address := trimmed(left(tail, -1));
        IF left(name, 1) = '"' AND name ~ '^"([^"\\]|\\.)*"$' THEN
            name := regexp_replace(substr(name, 2, length(name) - 2), '\\(.)', '\1', 'g');
        ELSIF name ~ '[<>]|@\S' AND (name ~ '[<>]' OR lower(btrim(name, '''')) <> lower(address)) THEN
            PERFORM refuse('bad_address', field, format('%s: %s is not one name and one address. Put commas between '
                'people, and double quotes around a name that holds <, > or @', field, quoted(raw)));
        END IF;
    ELSIF right(address, 1) = ')' THEN
        parts := regexp_match(address, '^(\S+)\s*\(([^()@]*)\)$');
        address := parts[1];
        name := parts[2];
    END IF;
    IF is_usual(address) IS NOT TRUE THEN
        address := normalize(regexp_replace(address, '^mailto:|^[''"](.*)[''"]$', '\1', 'i'));
        IF left(address, 1) = '"' THEN  -- needless quotes go, so that one mailbox has one spelling
            address := regexp_replace(address, format('^"(%s(?:\.%1$s)*)"@', atom), '\1@');
        END IF;
        IF address IS NULL OR octet_length(address) > 254
            OR address !~ format('^(%s(\.%1$s)*|%3$s)@(%2$s(\.%2$s)+|localhost)$', atom, label, in_quotes)
            OR address ~ '[\u2000-\u200b\u2028-\u202f\u3000\ufeff\ufffd]|[@.]-[^@]*$|-(\.[^@]*)?$'
            OR address ~ '=\?[^?]*\?[bBqQ]\?|[^@.]{64}[^@]*$'  -- an encoded word, or too long a label
            -- In its xn-- form a label is longer by at least five.
            OR NOT is_plain(address) AND EXISTS (SELECT FROM string_to_table(split_part(address, '@', 2), '.') part
                                                 WHERE length(part) > 57 AND NOT is_plain(part))
            -- Punctuation, symbols and emoji, which no domain may hold.
            OR address ~ '@.*[\u00a1-\u00ac\u00ae-\u00b6\u00b8-\u00bf\u00d7\u00f7\u200e-\u2bff\u3001\u3008-\u3020'
                         '\ue000-\uf8ff\uff01-\uff0c\uff0f\uff1a-\uff20\U0001f000-\U0001faff]'
        THEN
            PERFORM refuse('bad_address', field, format('%s: %s is not an email address%s', field, quoted(raw), CASE
                WHEN raw ~ '\ufffd' THEN '. A letter was lost when it was read in the wrong encoding'
                WHEN raw !~ '@' THEN '. If it is part of a name that holds a comma, put the name in double quotes'
                WHEN raw ~ '@.*\s.*@' THEN '. Put commas between addresses' END));
        END IF;
        address := split_part(address, '@', 1) || '@' || lower(split_part(address, '@', 2));
    END IF;
    RETURN coalesce(one_line(name) || ' <' || address || '>', address);
END $$;

-- People with commas, semicolons or line breaks between them, perhaps in groups such as `Team: ana@x, bo@x;`.
-- It stops soon after the 1,000th.
CREATE OR REPLACE FUNCTION read_list(field text, raw text) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    list text := trimmed(btrim(trimmed(raw), E',; \t\r\n'));
    may_have_groups CONSTANT boolean := strpos(raw, ':') > 0 AND strpos(raw, ';') > 0;
    entries text[] := '{}';
    piece text;
    member text;
BEGIN
    IF list IS NULL THEN
        RETURN entries;
    ELSIF strpos(list, ':') > 0 AND list ~ '[\r\n]\s*[\w-]+:' THEN
        PERFORM refuse('bad_address', field, field || ' holds a line break followed by a header');
    ELSIF list ~ '^[^@<>]*<[^<>]*>$' AND NOT (may_have_groups AND list ~ ':\s*;') THEN
        RETURN ARRAY[read_address(field, list)];  -- one person, whatever the name holds
    ELSIF strpos(list, '"') > 0 AND list !~ '^([^"]|"([^"\\]|\\.)*")*$' THEN
        PERFORM refuse('bad_address', field, field || ' has a double quote that is not closed');
    END IF;
    FOR piece IN SELECT m[1] FROM regexp_matches(
        list, '(?:"(?:[^"\\]|\\.)*"|\([^()@"]*\)|[^,;"\r\n\uff0c\uff1b])+,?', 'g') m
    LOOP
        IF may_have_groups THEN
            member := regexp_replace(left(piece, 2000), '^\s*(?:"[^"]*"\s*|[^:"<>@()]+):', '');
            -- In `Acme: Orders <a@x>; Bo <b@x>` the colon is part of a name.
            IF member <> left(piece, 2000) AND (right(piece, 1) = ',' OR member !~ '^\s*[^\s"<][^<]*<') THEN
                piece := member || substr(piece, 2001);
            END IF;
        END IF;
        piece := trimmed(rtrim(piece, ','));
        CONTINUE WHEN piece IS NULL;
        entries := entries || read_address(field, piece);
        EXIT WHEN cardinality(entries) > 1000;
    END LOOP;
    RETURN entries;
END $$;

CREATE OR REPLACE FUNCTION read_addresses(field text, raw text) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    entries text[] := '{}';
    item jsonb;
BEGIN
    IF octet_length(raw) > 200000 THEN
        PERFORM refuse('too_large', field, field || ' is longer than 200,000 bytes');
    ELSIF is_usual(raw) THEN
        RETURN ARRAY[raw];
    END IF;
    raw := trimmed(raw);
    IF left(raw, 1) = '{' OR left(raw, 1) = '[' AND raw ~ '^\[\s*(["{''\]]|$)|\]$' THEN
        FOR item IN SELECT jsonb_array_elements(read_array(field, raw)) LOOP
            entries := entries || CASE jsonb_typeof(item)
                WHEN 'object' THEN ARRAY[read_address(
                    field, coalesce(item ->> 'address', item ->> 'email', item::text), item ->> 'name')]
                ELSE read_list(field, item #>> '{}') END;
            EXIT WHEN cardinality(entries) > 1000;
        END LOOP;
    ELSE
        entries := read_list(field, raw);
    END IF;
    IF cardinality(entries) > 1000 THEN
        PERFORM refuse('too_large', field, field || ' has more than 1,000 addresses');
    END IF;
    RETURN entries;
END $$;

-- The one address that a row of `suppressions` names, in the spelling in which addresses are compared.
CREATE OR REPLACE FUNCTION read_suppressed_address(raw text, action text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    entries text[];
BEGIN
    -- Whatever is on the list can be lifted, even if it could not be added today.
    IF action = 'lift' AND raw !~ '[<\s]' AND EXISTS (SELECT FROM suppressed s WHERE s.address_mark = address_mark(raw))
    THEN
        RETURN bare(raw);
    END IF;
    entries := read_addresses('address', raw);
    IF cardinality(entries) <> 1 THEN
        PERFORM refuse('bad_address', 'address', 'address must be one address');
    ELSIF bare(entries[1]) ~ '\*|^[%?]|[%?]@' THEN
        PERFORM refuse('bad_address', 'address', format(
            'address: %s is a wildcard, and would block nobody. Give each address in full', quoted(raw)));
    END IF;
    RETURN bare(entries[1]);
END $$;

-- Reading times.

-- ISO 8601, the form of a Date header (RFC 2822), or that of JavaScript's Date. Each needs its time zone.
CREATE OR REPLACE FUNCTION read_time(field text, raw text) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    year CONSTANT text := '(?:19[7-9]|[2-8]\d\d)\d';
    month CONSTANT text := '(?:JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)';
    value text := upper(trimmed(left(raw, 200)) COLLATE "C");
    parts text[];  -- the day, the time of day and the zone
    weekday text;
BEGIN
    IF value IS NULL THEN
        RETURN NULL;
    END IF;
    parts := coalesce(
        regexp_match(value, '^(' || year || '-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:[.,]\d{1,9})?)?) ?(.*))?$'),
        regexp_match(value, '^(' || year || '\d\d\d\d)T(\d\d\d\d(?:\d\d(?:[.,]\d{1,9})?)?)(.*)$'));
    IF parts IS NULL THEN
        weekday := substring(value FROM '^(MON|TUE|WED|THU|FRI|SAT|SUN)');
        parts := regexp_match(ltrim(substr(value, coalesce(length(weekday), 0) + 1), ', '), format(
            '^((?:\d\d? +%1$s|%1$s \d\d?) %2$s) (\d\d:\d\d(?::\d\d)?) *(?:GMT(?=[+-]))?(\S*)(?: \(.*\))?$', month, year));
    END IF;
    IF parts IS NOT NULL AND coalesce(parts[3], '') = '' THEN
        PERFORM refuse('bad_time', field, format('%s %s has no time zone. Give an offset, as in 2027-03-04T09:00+01:00 '
            'or 2027-03-04T08:00Z', field, quoted(raw)));
    ELSIF parts IS NULL OR parts[3] !~ '^(Z|UTC?|GMT|[+-]\d\d(:?\d\d)?)$' THEN
        PERFORM refuse('bad_time', field, format('%s %s is not an ISO 8601 or RFC 2822 time with an offset, such as '
            '2027-03-04T09:00+01:00. Other spellings, and zones such as CST, are ambiguous', field, quoted(raw)));
    ELSIF weekday <> to_char(parts[1]::date, 'DY') THEN
        PERFORM refuse('bad_time', field, format('%s %s names the wrong day of the week', field, quoted(raw)));
    END IF;
    RETURN format('%s %s %s', parts[1], replace(parts[2], ',', '.'), parts[3])::timestamptz;
EXCEPTION WHEN data_exception THEN
    PERFORM refuse('bad_time', field, format('%s %s is not a real date and time', field, quoted(raw)));
END $$;

-- Reading the column `headers`.

-- What stands in angle brackets in a header, or if nothing does, what stands between separators.
CREATE OR REPLACE FUNCTION header_items(value text, separator text) RETURNS SETOF text LANGUAGE sql IMMUTABLE AS $$
    SELECT btrim(m[1], E' \t') FROM regexp_matches(value, '<([^<>]+)>', 'g') m
    UNION ALL
    SELECT item FROM regexp_split_to_table(value, separator) item WHERE item <> '' AND value !~ '<[^<>]+>'
$$;

-- Refuses a value that daemon/message/custom_headers.py could not write in its header's syntax.
CREATE OR REPLACE FUNCTION check_header_syntax(name text, value text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF name ~* '^(disposition-notification|return-receipt|errors|mail-followup)-to$' THEN
        PERFORM read_list('headers: ' || name, one_line(value));
    ELSIF lower(name) IN ('in-reply-to', 'references') OR lower(name) = 'list-id' AND right(one_line(value), 1) = '>' THEN
        IF lower(name) = 'list-id' AND one_line(value) !~ '(^|<)[!-;=?-~]+>$' OR EXISTS (
            SELECT FROM header_items(value, '[, \t]+') id WHERE length(id) > 900 OR id !~ '^[!-;=?-~]+$')
        THEN
            PERFORM refuse('bad_header', 'headers', format(
                'headers: each id in %s must be up to 900 ASCII characters, with no spaces', name));
        END IF;
    ELSIF name ~* '^list-(unsubscribe|subscribe|help|post|owner|archive)$' AND octet_length(value) > 300 THEN
        IF EXISTS (SELECT FROM header_items(value, '(?i), *(?=https?:|mailto:)') link  -- an escaped byte takes three
                   WHERE octet_length(link) + 2 * octet_length(regexp_replace(link, '[!-;=@-~]', '', 'g')) > 970)
        THEN
            PERFORM refuse('bad_header', 'headers', format('headers: a link in %s is longer than 970 bytes', name));
        END IF;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION read_headers(raw text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    given jsonb;
    headers jsonb := '{}';
    header record;
BEGIN
    IF octet_length(raw) > 100000 THEN
        PERFORM refuse('too_large', 'headers', 'headers is longer than 100,000 bytes');
    END IF;
    given := nullif(nullif(read_json('headers', trimmed(raw)), 'null'), '[]');
    IF jsonb_typeof(given) <> 'object' THEN
        PERFORM refuse('bad_header', 'headers', 'headers must be a JSON object, such as {"X-Campaign": "spring"}');
    ELSIF (SELECT count(*) FROM jsonb_object_keys(given)) > 200 THEN
        PERFORM refuse('too_large', 'headers', 'headers has more than 200 entries');
    END IF;
    FOR header IN SELECT btrim(key) AS name, jsonb_typeof(value) AS type, trimmed(value #>> '{}') AS text
                  FROM jsonb_each(given) LOOP
        IF length(header.name) > 76 OR header.name !~ '^[!-9;-~]+$' THEN  -- a counted pattern is far slower
            PERFORM refuse('bad_header', 'headers', format('headers: %s is not a header name', quoted(header.name)));
        ELSIF header.name ~* ('^(from|to|cc|bcc|reply-to|sender|subject|date|message-id|mime-version|return-path|'
            'received|dkim-signature|apparently-to|resent-.*|content-(?!language$).*|x-sendledger-.*|'
            'resend-idempotency-key)$')
        THEN
            PERFORM refuse('reserved_header', 'headers', format(
                'headers: %s is reserved. It comes from its own column, or sendledger sets it', header.name));
        ELSIF header.type IN ('object', 'array') OR header.text ~ '[\u0001-\u0008\u000a-\u001f\u007f]' THEN
            PERFORM refuse('bad_header', 'headers', format('headers: %s must be one line of text', header.name));
        ELSIF header.text IS NOT NULL THEN
            PERFORM check_header_syntax(header.name, header.text);
            headers := headers || jsonb_build_object(header.name, header.text);
        END IF;
    END LOOP;
    RETURN nullif(headers, '{}');
END $$;

-- Reading the column `attachments`.

-- From base64url, padded or not.
CREATE OR REPLACE FUNCTION padded_base64(value text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN replace(replace(value, '-', '+'), '_', '/') || repeat('=', (4 - octet_length(value) % 4) % 4);

CREATE OR REPLACE FUNCTION read_base64(field text, value text) RETURNS bytea LANGUAGE plpgsql AS $$
BEGIN
    IF left(value, 5) = 'data:' THEN
        value := substr(value, strpos(left(value, 300), ';base64,') + 8);
    END IF;
    -- decode() skips spaces, and so would take some plain sentences for base64.
    IF strpos(rtrim(left(value, 4096), ' '), ' ') > 0 THEN
        RAISE data_exception;
    ELSIF octet_length(value) >= 64 AND strpos(value, E'\n') = 0
        AND (octet_length(value) % 4 > 0 OR strpos(value, '-') > 0 OR strpos(value, '_') > 0)
    THEN
        value := padded_base64(value);
    END IF;
    RETURN decode(value, 'base64');
EXCEPTION WHEN data_exception THEN
    PERFORM refuse('bad_attachment', field, field || ': content is not base64. For plain text, add "encoding": "utf8"');
END $$;

-- An attachment's bytes. The encodings have the names that Node.js gives them.
CREATE OR REPLACE FUNCTION read_file_content(field text, value text, encoding text) RETURNS bytea
LANGUAGE plpgsql AS $$
DECLARE
    content bytea;
BEGIN
    IF left(value, 300) ~ '^(filesystem(-v2)?|s3|database|azure)(:.*)?$' THEN
        PERFORM refuse('bad_attachment', field, field || ': content is n8n''s storage marker, not the file. '
            'Use an Extract From File node to get base64');
    END IF;
    CASE translate(lower(coalesce(encoding, 'base64')), '-_', '')
        WHEN 'base64' THEN content := read_base64(field, nullif(nullif(value, 'undefined'), 'null'));
        WHEN 'base64url' THEN content := read_base64(field, padded_base64(value));
        WHEN 'hex' THEN content := decode(value, 'hex');
        WHEN 'utf8' THEN content := convert_to(value, 'UTF8');
        WHEN 'latin1', 'binary', 'ascii' THEN content := convert_to(value, 'LATIN1');
        ELSE PERFORM refuse('bad_attachment', field, format(
            '%s: the encoding %s is none of base64, base64url, hex, utf8 and latin1', field, quoted(encoding)));
    END CASE;
    IF coalesce(octet_length(content), 0) = 0 THEN
        PERFORM refuse('bad_attachment', field, field || ' has no content');
    END IF;
    RETURN content;
EXCEPTION WHEN data_exception THEN
    PERFORM refuse('bad_attachment', field, format('%s: content is not in the encoding %s', field, quoted(encoding)));
END $$;

-- For each of our fields that an attachment has, the name that it has there: ours, or that of nodemailer, n8n,
-- Resend, SendGrid or Postmark. A field that would have no effect is refused, unless it only describes the file.
CREATE OR REPLACE FUNCTION read_file_fields(field text, item jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    ours CONSTANT jsonb := '{
        "content": "content", "data": "content", "filename": "filename", "name": "filename",
        "contenttype": "content_type", "mimetype": "content_type", "type": "content_type",
        "cid": "cid", "contentid": "cid", "inlinecontentid": "cid", "encoding": "encoding",
        "disposition": "disposition", "contentdisposition": "disposition"}';
    descriptive CONSTANT text[] := '{id,size,bytes,filesize,contentlength,filetype,fileextension,directory}';
    names jsonb := '{}';
    given record;
    meant text;
BEGIN
    IF item - '{filename,content,content_type}'::text[] = '{}' AND jsonb_typeof(item -> 'filename') = 'string'
        AND jsonb_typeof(item -> 'content') = 'string'
    THEN  -- the usual file, which needs no query
        RETURN '{"filename": "filename", "content": "content", "content_type": "content_type"}';
    END IF;
    FOR given IN SELECT key AS name, translate(lower(key), '-_', '') AS plain, jsonb_typeof(value) AS type
                 FROM jsonb_each(item) WHERE value NOT IN ('null', '""', '{}', '[]') LOOP
        CONTINUE WHEN given.plain = ANY (descriptive);
        CONTINUE WHEN given.plain = 'contenttransferencoding' AND lower(item ->> given.name) = 'base64';
        meant := ours ->> given.plain;
        IF given.plain IN ('path', 'href', 'url') THEN
            PERFORM refuse('bad_attachment', field, format(
                '%s: sendledger fetches no files. In place of %s, give the content in base64', field, given.name));
        ELSIF meant IS NULL THEN
            PERFORM refuse('bad_attachment', field, format('%s: %s is not a field of an attachment. Those are filename, '
                'content, content_type, cid, encoding and disposition', field, quoted(given.name)));
        ELSIF given.type <> 'string' AND (given.type <> 'number' OR meant = 'content') THEN
            PERFORM refuse('bad_attachment', field, format('%s: %s must be text', field, given.name));
        ELSIF item -> (names ->> meant) <> item -> given.name THEN
            PERFORM refuse('bad_attachment', field, format(
                '%s: %s and %s mean the same, but differ', field, names ->> meant, given.name));
        END IF;
        names := names || jsonb_build_object(meant, given.name);
    END LOOP;
    RETURN names;
END $$;

-- Whether the HTML has a link cid:ID, in which punctuation may be escaped.
CREATE OR REPLACE FUNCTION shows_cid(html text, cid text) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN coalesce(html ~ ('[Cc][Ii][Dd]:' || regexp_replace(cid, '[^A-Za-z0-9]', '(?:\\\&|%..|&#?\\w+;)', 'g')
                            || '(?:[\s"''<>()]|$)'), false);

-- The JSON of attachments with a marker, \u0001 and a number, in place of each long content. `pieces` is that JSON
-- split at its double quotes, and the number is the content's place there. Parsing would copy a file many times.
CREATE OR REPLACE FUNCTION without_long_contents(pieces text[]) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    kept text[];
BEGIN
    FOR n IN 1 .. cardinality(pieces) LOOP
        kept[n] := CASE WHEN octet_length(pieces[n]) > 10000 AND lower(left(pieces[n - 2], 10)) IN ('content', 'data')
                             AND btrim(pieces[n - 1]) = ':' AND strpos(pieces[n], '\') = 0
                        THEN '\u0001' || n ELSE pieces[n] END;
    END LOOP;
    RETURN array_to_string(kept, '"');
END $$;

CREATE OR REPLACE FUNCTION read_attachments(raw text, html text, OUT described jsonb, OUT bytes bytea[])
LANGUAGE plpgsql AS $$
DECLARE
    items jsonb;
    item jsonb;
    names jsonb;
    field text;
    content bytea;
    filename text;
    content_type text;
    cid text;
    disposition text;
    pieces text[];
    place integer;
BEGIN
    IF octet_length(raw) > 100000 AND octet_length(raw) - octet_length(replace(raw, '"', '')) < 50000 THEN
        IF strpos(raw, '\/') > 0 AND strpos(raw, '\\') = 0 THEN  -- as PHP writes a slash
            raw := replace(raw, '\/', '/');
        END IF;
        pieces := string_to_array(raw, '"');
        raw := without_long_contents(pieces);
    END IF;
    raw := CASE WHEN ascii(raw) IN (ascii('['), ascii('{')) THEN raw ELSE nullif(trimmed(raw), 'null') END;
    IF raw ~ '^(filesystem(-v2)?|s3|database)$' THEN
        PERFORM read_file_content('attachments', raw, NULL);
    END IF;
    items := read_array('attachments', raw);
    IF jsonb_array_length(items) > 500 THEN
        PERFORM refuse('too_large', 'attachments', 'attachments has more than 500 files');
    END IF;
    FOR item IN SELECT value FROM jsonb_array_elements(items) LOOP
        field := format('attachments[%s]', coalesce(cardinality(bytes), 0));
        IF item = 'null' THEN  -- what JSON makes of a file that a workflow did not find
            PERFORM refuse('bad_attachment', field, field || ' is null, so a file seems to be missing');
        ELSIF jsonb_typeof(item) <> 'object' THEN
            PERFORM refuse('bad_attachment', field, field || ' must be an object with filename and content');
        END IF;
        names := read_file_fields(field, item);
        place := CASE WHEN pieces IS NOT NULL THEN substring(left(item ->> (names ->> 'content'), 7) FROM '^\u0001(\d{1,5})$') END;
        content := read_file_content(field, coalesce(pieces[place], item ->> (names ->> 'content')), item ->> (names ->> 'encoding'));
        cid := nullif(btrim(regexp_replace(item ->> (names ->> 'cid'), '^cid:', ''), '<> '), '');
        filename := coalesce(one_line(item ->> (names ->> 'filename')), cid);
        content_type := trimmed(item ->> (names ->> 'content_type'));
        disposition := lower(item ->> (names ->> 'disposition'));
        IF filename IS NULL OR length(filename) > 1000 THEN
            PERFORM refuse('bad_attachment', field, field || ' needs a filename, of at most 1,000 characters');
        ELSIF length(content_type) > 255 OR length(split_part(content_type, ';', 1)) > 128 OR NOT is_plain(content_type)
            OR content_type !~ '^[\w.+!#$&^-]+/[\w.+!#$&^-]+( *;[ -~]*)?$'
        THEN
            PERFORM refuse('bad_attachment', field, format('%s: %s is not a content type', field, quoted(content_type)));
        ELSIF length(cid) > 250 OR cid !~ '^[!-;=?-~]+$' THEN
            PERFORM refuse('bad_attachment', field, field || ': a cid is up to 250 ASCII characters, with no spaces');
        ELSIF disposition IS NOT NULL
            AND disposition <> (CASE WHEN shows_cid(html, cid) THEN 'inline' ELSE 'attachment' END)
        THEN
            PERFORM refuse('bad_attachment', field, format('%s: the disposition %s cannot be honoured. A file is inline '
                'if the HTML shows it as cid:ID, and otherwise an attachment', field, quoted(disposition)));
        ELSIF names ->> 'cid' <> 'cid' AND NOT shows_cid(html, cid) THEN
            cid := NULL;  -- it has no effect, and would change the digest that such an email had in format 1
        END IF;
        described := coalesce(described, '[]') || jsonb_build_object(
            'filename', filename, 'content_type', content_type, 'cid', cid,
            'size', octet_length(content), 'sha256', encode(sha256(content), 'hex'));
        IF place <= cardinality(pieces) THEN
            pieces[place] := NULL;
        END IF;
        bytes[jsonb_array_length(described)] := content;
    END LOOP;
    content := NULL;  -- returning copies the files once more
END $$;

-- Decoding MIME. A message is handled as Latin-1 text, which has one character for each byte.

-- All but the first `count` characters, which is at least one. Unlike `substr`, it does not count the rest.
CREATE OR REPLACE FUNCTION without_first(count integer, value text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN right(value, -count);

-- Null if Postgres does not know the character set, or the bytes are not in it.
CREATE OR REPLACE FUNCTION decode_text(bytes bytea, charset text) RETURNS text LANGUAGE plpgsql STABLE AS $$ BEGIN
    charset := lower(coalesce(charset, 'utf-8'));
    RETURN convert_from(bytes, CASE charset WHEN 'us-ascii' THEN 'utf-8' WHEN 'gb2312' THEN 'gbk'
                                            WHEN 'ks_c_5601-1987' THEN 'uhc' ELSE charset END);
EXCEPTION WHEN data_exception OR undefined_function THEN
    RETURN NULL;
END $$;

-- Decodes =C3 or %C3, depending on `sign`. A sign without two hex digits stands for itself.
CREATE OR REPLACE FUNCTION unescape(value text, sign text) RETURNS bytea LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    place integer;
    digits text;
    code integer;
BEGIN
    -- Each kind of escape is replaced at once, by the octal one that Postgres decodes. A text has few kinds.
    value := encode(convert_to(value, 'LATIN1'), 'escape');
    LOOP
        place := strpos(value, sign);
        EXIT WHEN place = 0;
        digits := substr(value, place + 1, 2);
        IF length(digits) = 2 AND ltrim(digits, '0123456789ABCDEFabcdef') = '' THEN
            code := get_byte(decode(digits, 'hex'), 0);
            value := replace(value, sign || digits, '\' || (code / 64)::text || (code / 8 % 8)::text || (code % 8)::text);
        ELSE
            value := regexp_replace(value, sign || '(?![0-9A-Fa-f]{2})', CASE sign WHEN '=' THEN '\\075' ELSE '\\045' END, 'g');
        END IF;
    END LOOP;
    RETURN decode(value, 'escape');
END $$;

-- Undoes a Content-Transfer-Encoding. Null if the body is not in it.
CREATE OR REPLACE FUNCTION decode_body(body text, encoding text) RETURNS bytea LANGUAGE plpgsql STABLE AS $$ BEGIN
    RETURN CASE WHEN encoding = 'base64' THEN decode(body, 'base64')
                WHEN encoding = 'quoted-printable' THEN unescape(replace(body, E'=\r\n', ''), '=')
                WHEN encoding IN ('7bit', '8bit', 'binary') THEN convert_to(body, 'LATIN1') END;
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

-- A header's text with its encoded words (RFC 2047) decoded, or as it is if one of them cannot be.
CREATE OR REPLACE FUNCTION decode_words(value text) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    pattern CONSTANT text := '=\?[^?\s]+\?[bBqQ]\?[^?\s]*\?=';
    gaps text[];
    word text[];
    n integer := 0;
    charset text;
    bytes bytea := '';  -- of adjacent words, since some senders split a character between two
    decoded text := '';
BEGIN
    IF strpos(value, '=?') = 0 OR octet_length(value) > 50000 THEN
        RETURN value;
    END IF;
    gaps := regexp_split_to_array(value, pattern);
    FOR word IN SELECT string_to_array(m[1], '?') FROM regexp_matches(value, pattern, 'g') m LOOP
        n := n + 1;
        IF n = 1 OR btrim(gaps[n]) <> '' OR split_part(word[2], '*', 1) <> charset THEN
            decoded := decoded || decode_text(bytes, charset) || CASE WHEN n = 1 OR btrim(gaps[n]) <> '' THEN gaps[n] ELSE '' END;
            bytes := '';
            charset := split_part(word[2], '*', 1);
        END IF;
        bytes := bytes || CASE lower(word[3]) WHEN 'b' THEN decode_body(padded_base64(word[4]), 'base64')
                                              ELSE decode_body(replace(word[4], '_', ' '), 'quoted-printable') END;
    END LOOP;
    RETURN coalesce(decoded || decode_text(bytes, charset) || gaps[n + 1], value);
END $$;

-- One parameter of a header such as Content-Type. It may come in sections and with a charset (RFC 2231).
CREATE OR REPLACE FUNCTION mime_parameter(header text, name text) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    parameters text[];
    given text;
    label text;
    value text;
    plain text;
    sections text;
    charset text;
BEGIN
    IF strpos(lower(header), name) = 0 THEN
        RETURN NULL;
    END IF;
    header := left(header, 10000);
    IF header ~ '^(?:[^"\n]|"[^";\\]*")*$' THEN  -- no semicolon is in quotes, as is usual, which spares a query
        parameters := string_to_array(header, ';');
    ELSE
        parameters := ARRAY(SELECT m[1] FROM regexp_matches(header, '(?:[^;"\n]|"(?:[^"\\]|\\.)*")+', 'g') m);
    END IF;
    FOREACH given IN ARRAY parameters LOOP
        label := lower(btrim(split_part(given, '=', 1)));
        CONTINUE WHEN split_part(label, '*', 1) <> name;
        value := btrim(substr(given, strpos(given, '=') + 1));
        IF left(value, 1) = '"' THEN
            value := replace(replace(substr(left(value, -1), 2), '\"', '"'), '\\', '\');
        END IF;
        IF label = name THEN
            plain := coalesce(plain, value);
        ELSIF sections IS NULL AND right(label, 1) = '*' THEN
            charset := nullif(split_part(value, '''', 1), '');
            sections := regexp_replace(value, '^[^'']*''[^'']*''', '');
        ELSE
            sections := concat(sections, CASE WHEN right(label, 1) = '*' THEN value ELSE replace(value, '%', '%25') END);
        END IF;
    END LOOP;
    RETURN coalesce(CASE WHEN is_plain(sections) THEN decode_text(unescape(sections, '%'), charset) END, sections, plain);
END $$;

-- A header block as an object with names in lower case. The values of a repeated name are on lines of their own.
CREATE OR REPLACE FUNCTION header_fields(head text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    fields jsonb := '{}';
    lines text[];
    line text;
    name text;
    value text;
BEGIN
    IF octet_length(head) > 300000 THEN
        PERFORM refuse('too_large', 'raw', 'raw has more than 300,000 bytes of headers');
    ELSIF NOT is_plain(head) THEN
        head := coalesce(decode_text(convert_to(head, 'LATIN1'), 'utf-8'), head);
    END IF;
    lines := string_to_array(replace(replace(head, E'\t', ' '), E'\r\n ', ' '), E'\r\n');
    IF cardinality(lines) > 500 THEN
        PERFORM refuse('too_large', 'raw', 'raw has more than 500 headers');
    END IF;
    FOREACH line IN ARRAY lines LOOP
        CONTINUE WHEN line = '';
        IF line !~ '^[!-9;-~]+ *:' THEN
            PERFORM refuse('bad_message', 'raw', format(
                'raw: %s is not a header. A message is its headers, an empty line, and its body', quoted(line)));
        END IF;
        name := lower(rtrim(split_part(line, ':', 1)) COLLATE "C");
        value := btrim(substr(line, strpos(line, ':') + 1));
        IF fields ->> name <> value THEN
            value := (fields ->> name) || E'\n' || value;
        END IF;
        fields := fields || jsonb_build_object(name, value);
    END LOOP;
    RETURN fields;
END $$;

-- The header block of a message or part, with the line break that ends its last header.
CREATE OR REPLACE FUNCTION head_of(part text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN left(part, 2) = E'\r\n' THEN '' ELSE split_part(part, E'\r\n\r\n', 1) || E'\r\n' END;

-- The parts of a multipart body, without what stands before the first and after the last.
CREATE OR REPLACE FUNCTION split_parts(body text, boundary text) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    delimiter CONSTANT text := E'\r\n--' || boundary;
    pieces text[];
    parts text[] := '{}';
    first integer;  -- the piece with which the present part begins
    rest_of_line text;
BEGIN
    -- Counted first, since millions of pieces would take much memory.
    IF octet_length(body) > 10000 AND octet_length(body) - octet_length(replace(body, delimiter, substr(delimiter, 2))) > 2000 THEN
        PERFORM refuse('too_large', 'raw', 'raw has more than 500 parts');
    END IF;
    pieces := string_to_array(E'\r\n' || body, delimiter);
    FOR n IN 2 .. cardinality(pieces) + 1 LOOP
        rest_of_line := coalesce(split_part(left(pieces[n], 1000), E'\r', 1), '--');
        CONTINUE WHEN rtrim(rest_of_line, E' \t') NOT IN ('', '--');  -- an inner boundary that begins with this one
        IF first = n - 1 THEN
            parts := parts || pieces[first];
        ELSIF first IS NOT NULL THEN
            parts := parts || array_to_string(pieces[first:n - 1], delimiter);
        END IF;
        EXIT WHEN left(rest_of_line, 2) = '--';
        pieces[n] := without_first(length(rest_of_line) + 2, pieces[n]);
        first := n;
    END LOOP;
    RETURN parts;
END $$;

-- Raw messages. One is stored as it is sent, and also decoded into the usual columns, so that previews, search,
-- erasure and receipts treat it as any other email.

-- The column `raw` holds the message itself, its base64, or the hex that a cast from bytea gives.
-- Only the message itself has a colon.
CREATE OR REPLACE FUNCTION raw_bytes(raw text) RETURNS bytea LANGUAGE plpgsql STABLE STRICT AS $$ BEGIN
    RETURN CASE WHEN strpos(raw, ':') > 0 THEN convert_to(raw, 'UTF8')
                WHEN left(raw, 2) = '\x' THEN raw::bytea
                WHEN strpos(raw, E'\n') = 0 THEN decode(padded_base64(raw), 'base64')
                ELSE decode(raw, 'base64') END;
EXCEPTION WHEN data_exception THEN
    RETURN convert_to(raw, 'UTF8');
END $$;

-- How a refused message is kept: not in base64, so that erasure can find the addresses in it.
CREATE OR REPLACE FUNCTION readable_raw(raw text) RETURNS text LANGUAGE sql STABLE STRICT
    RETURN (SELECT coalesce(decode_text(bytes, 'utf-8'), encode(bytes, 'escape')) FROM raw_bytes(left(raw, 60000000)) bytes);

-- Fills in the bodies, the attachments, `raw_digest` and `unconvertible`. `fields` are the message's own headers.
CREATE OR REPLACE FUNCTION read_parts(INOUT c contents, fields jsonb, body text, line_ends_changed boolean)
LANGUAGE plpgsql AS $$
DECLARE
    waiting text[] := '{}';  -- a stack of the parts still to read
    paths text[] := '{}';  -- for each of them, the multiparts around it, as in /mixed/alternative
    top integer := 0;
    parts_read integer := 0;
    path text := '';
    children text[];
    head text;
    media_type text;
    encoding text;
    filename text;
    content bytea;
    content_hash text;
    body_text text;
    files bytea[];
    summary text := '';
    has_lone_body boolean := false;
BEGIN
    LOOP
        parts_read := parts_read + 1;
        media_type := lower(btrim(split_part(coalesce(fields ->> 'content-type', 'text/plain'), ';', 1)));
        media_type := CASE WHEN strpos(media_type, '/') > 0 THEN media_type ELSE 'text/plain' END;
        encoding := lower(coalesce(fields ->> 'content-transfer-encoding', '7bit'));
        IF parts_read + top > 500 OR cardinality(string_to_array(path, '/')) > 11 THEN
            PERFORM refuse('too_large', 'raw', 'raw has more than 500 parts, or parts nested more than 10 deep');
        ELSIF strpos(concat(fields ->> 'content-type', encoding), E'\n') > 0 THEN
            PERFORM refuse('bad_message', 'raw', 'raw has a part with two Content-Type or Content-Transfer-Encoding '
                'headers that differ, so mail programs would not agree on what it shows');
        ELSIF encoding = 'binary' AND line_ends_changed AND media_type !~ '^(text|multipart)/' THEN
            PERFORM refuse('bad_message', 'raw', 'raw has a binary part, which SMTP would damage. Encode it in base64');
        ELSIF media_type IN ('multipart/signed', 'multipart/encrypted') OR media_type LIKE '%pkcs7-mime' THEN
            c.unconvertible := 'it is signed or encrypted';
        END IF;
        children := CASE WHEN media_type LIKE 'multipart/%'
                         THEN split_parts(body, mime_parameter(fields ->> 'content-type', 'boundary')) END;
        IF cardinality(children) > 0 THEN
            FOR n IN REVERSE cardinality(children) .. 1 LOOP
                top := top + 1;
                waiting[top] := children[n];
                paths[top] := path || substr(media_type, 10);
            END LOOP;
            children := NULL;
            summary := concat(summary, path, fields || jsonb_build_object('content-type', media_type));
            IF media_type NOT IN ('multipart/mixed', 'multipart/alternative', 'multipart/related') THEN
                c.unconvertible := coalesce(c.unconvertible, 'it has a special kind of multipart');
            END IF;
        ELSE
            content := decode_body(body, encoding);
            filename := one_line(decode_words(coalesce(mime_parameter(fields ->> 'content-disposition', 'filename'),
                                                       mime_parameter(fields ->> 'content-type', 'name'))));
            body_text := CASE WHEN filename IS NULL AND coalesce(fields ->> 'content-disposition', '') NOT ILIKE 'attachment%'
                AND (media_type = 'text/plain' AND c.text_body IS NULL OR media_type = 'text/html' AND c.html_body IS NULL)
                THEN decode_text(content, mime_parameter(fields ->> 'content-type', 'charset')) END;
            IF content IS NULL THEN
                c.unconvertible := coalesce(c.unconvertible, 'a part cannot be decoded');
                content := convert_to(body, 'LATIN1');
            END IF;
            content_hash := encode(sha256(content), 'hex');
            summary := concat(summary, path, fields, content_hash);
            IF body_text IS NULL THEN
                files[coalesce(cardinality(files), 0) + 1] := content;
                c.attachments := coalesce(c.attachments, '[]') || jsonb_build_object(
                    'filename', left(coalesce(filename, 'part-' || parts_read || CASE media_type WHEN 'text/plain' THEN '.txt'
                        WHEN 'text/html' THEN '.html' WHEN 'text/calendar' THEN '.ics' WHEN 'message/rfc822' THEN '.eml'
                        ELSE '' END), 1000),
                    'content_type', left(coalesce(fields ->> 'content-type', media_type), 1000),
                    'cid', nullif(left(btrim(fields ->> 'content-id', '<> '), 250), ''),
                    'size', octet_length(content), 'sha256', content_hash);
                IF path LIKE '%/alternative' OR filename IS NULL AND media_type LIKE 'text/%' THEN
                    c.unconvertible := coalesce(c.unconvertible,
                        'it has an invitation, or a body besides one text and one HTML in a common character set');
                END IF;
            ELSIF media_type = 'text/html' THEN
                c.html_body := body_text;
            ELSE
                c.text_body := body_text;
            END IF;
            has_lone_body := has_lone_body OR body_text IS NOT NULL AND path NOT LIKE '%/alternative%';
            c.size := c.size + coalesce(octet_length(body_text), octet_length(content));
        END IF;
        EXIT WHEN top = 0;
        head := head_of(waiting[top]);
        BEGIN
            fields := header_fields(head);
            body := without_first(length(head) + 2, waiting[top]);
        EXCEPTION WHEN SQLSTATE 'SL001' THEN  -- the part is sent all the same, and shown as a file
            fields := '{"content-type": "text/plain", "content-disposition": "attachment"}';
            body := waiting[top];
        END;
        path := paths[top];
        waiting[top] := NULL;
        top := top - 1;
    END LOOP;
    IF has_lone_body AND c.text_body IS NOT NULL AND c.html_body IS NOT NULL THEN
        c.unconvertible := coalesce(c.unconvertible, 'its text and its HTML are not alternatives of each other');
    END IF;
    c.attachment_bytes := files;
    c.raw_digest := encode(sha256(convert_to(summary, 'UTF8')), 'hex');
END $$;

-- The people in one header. Unless it is `needed`, a header that cannot be read names nobody.
CREATE OR REPLACE FUNCTION header_people(fields jsonb, name text, needed boolean) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    entries text[] := '{}';
BEGIN
    IF is_usual(fields ->> name) THEN
        RETURN ARRAY[fields ->> name];
    ELSIF fields ? name THEN
        entries := read_list('raw: ' || initcap(name), replace(fields ->> name, E'\n', ','));
        FOR n IN 1 .. cardinality(entries) LOOP
            entries[n] := one_line(decode_words(entries[n]));
        END LOOP;
    END IF;
    RETURN entries;
EXCEPTION WHEN SQLSTATE 'SL001' THEN
    IF needed THEN
        RAISE;
    END IF;
    RETURN '{}';
END $$;

-- A message as content. It goes to `envelope`, or if that is empty, to the people in its headers.
CREATE OR REPLACE FUNCTION read_message(bytes bytea, envelope text[] DEFAULT '{}', OUT c contents)
LANGUAGE plpgsql AS $$
DECLARE
    removed CONSTANT text := '(?:bcc|resent-bcc|return-path|x-sendledger-[^:\s]*|resend-idempotency-key)';
    message text;
    line_ends_changed boolean;
    head text;
    fields jsonb;
    name text;
    senders text[];
    by_headers CONSTANT boolean := cardinality(envelope) = 0;
BEGIN
    IF octet_length(bytes) > 40000000 THEN
        PERFORM refuse('too_large', 'raw', 'raw is over 40 MB');
    ELSIF position('\x00'::bytea IN bytes) > 0 THEN
        PERFORM refuse('bad_message', 'raw', 'raw holds a NUL byte, which no email may. Is it an .eml file, in UTF-8?');
    END IF;
    message := convert_from(bytes, 'LATIN1');
    IF left(message, 5) = 'From ' OR ascii(message) IN (10, 13, 239) THEN  -- a mailbox's separator, or a byte order mark
        message := regexp_replace(message, '^(?:\u00ef\u00bb\u00bf)?[\r\n]*(?:From +[^ :][^\n]*\n)?', '');
    END IF;
    c.size := octet_length(message);
    message := replace(replace(replace(message, E'\r\n', E'\n'), E'\r', E'\n'), E'\n', E'\r\n');
    line_ends_changed := octet_length(message) <> c.size;
    head := rtrim(head_of(message), E'\r\n') || E'\r\n';
    message := without_first(length(head) + 2, message);  -- from here on, the body
    IF message <> '' AND get_byte(bytes, octet_length(bytes) - 1) NOT IN (10, 13) THEN  -- it ends within a line
        message := message || E'\r\n';
    END IF;
    fields := header_fields(head);
    IF NOT fields ?| '{from,to,cc,bcc,subject,date,message-id,content-type}' THEN
        PERFORM refuse('bad_message', 'raw', 'raw is not a message: it has no From, To, Subject or Date header');
    END IF;

    FOREACH name IN ARRAY '{from,sender,resent-from,resent-sender}'::text[] LOOP
        CONTINUE WHEN NOT fields ? name;
        senders := header_people(fields, name, true);
        IF cardinality(senders) <> 1 THEN
            PERFORM refuse('bad_address', 'raw', format('raw: %s must be given once, with one address', initcap(name)));
        END IF;
        c.sender := CASE name WHEN 'from' THEN senders[1] ELSE c.sender END;
    END LOOP;
    c.recipients := header_people(fields, 'to', by_headers);
    c.cc := header_people(fields, 'cc', by_headers);
    c.bcc := CASE WHEN by_headers THEN header_people(fields, 'bcc', true) ELSE envelope END;
    c.reply_to := header_people(fields, 'reply-to', false);
    IF NOT by_headers THEN
        c.recipients := only_those(c.recipients, envelope);
        c.cc := only_those(c.cc, envelope);
    END IF;
    c.subject := one_line(left(decode_words(fields ->> 'subject'), 10000));
    c.message_id := substring(left(fields ->> 'message-id', 900) FROM '<[!-;=?-~]+>');
    c.unconvertible := CASE WHEN fields ? 'dkim-signature' THEN 'it is signed with DKIM'
                            WHEN c.subject LIKE '%=?%?_?%?=%' THEN 'its subject is in an uncommon character set'
                            WHEN fields ->> 'reply-to' <> '' AND c.reply_to = '{}' THEN 'its Reply-To cannot be read' END;

    -- What may differ when a program makes the same message again is no part of its digest.
    fields := fields - '{date,message-id,received,dkim-signature,content-length}'::text[];
    FOR name IN SELECT jsonb_object_keys(fields - '{from,to,cc,reply-to,subject,mime-version,content-type}'::text[]) LOOP
        IF name ~ ('^' || removed || '$') THEN
            fields := fields - name;
            head := regexp_replace(head, '^' || removed || '[ \t]*:.*\n(?:[ \t].*\n)*', '', 'gin');
        ELSIF name NOT LIKE 'content-%' OR name = 'content-language' THEN
            c.headers := coalesce(c.headers, '{}') || jsonb_build_object(initcap(name COLLATE "C"), decode_words(fields ->> name));
        END IF;
    END LOOP;
    c.size := 0;
    c := read_parts(c, fields, message, line_ends_changed);
    c.raw := convert_to(head || E'\r\n' || message, 'LATIN1');
    c.size := c.size + octet_length(c.raw);
END $$;

CREATE OR REPLACE FUNCTION only_those(entries text[], wanted text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$ BEGIN
    IF entries <@ wanted THEN
        RETURN entries;
    END IF;
    RETURN ARRAY(SELECT entry FROM unnest(entries) entry WHERE bare(entry) = ANY (ARRAY(SELECT bare(unnest(wanted)))));
END $$;

-- The content of an insert with `raw`. `c` has what was read from `sender` and the columns of people: the envelope.
CREATE OR REPLACE FUNCTION read_raw(given intents, c contents) RETURNS contents LANGUAGE plpgsql AS $$
DECLARE
    envelope_sender CONSTANT text := c.sender;
    clash CONSTANT text := CASE
        WHEN given.subject <> '' THEN 'subject' WHEN given.text_body <> '' THEN 'text_body'
        WHEN given.html_body <> '' THEN 'html_body' WHEN given.reply_to <> '' THEN 'reply_to'
        WHEN given.attachments NOT IN ('', '[]') THEN 'attachments' WHEN given.headers NOT IN ('', '{}') THEN 'headers'
        WHEN given.follows <> '' THEN 'follows' END;
BEGIN
    IF clash IS NOT NULL THEN
        PERFORM refuse('bad_message', clash, clash || ' cannot be given with raw, which is sent as it is');
    ELSIF octet_length(given.raw) > 81000000 THEN
        PERFORM refuse('too_large', 'raw', 'raw is over 40 MB');
    END IF;
    c := read_message(raw_bytes(given.raw), c.recipients || c.cc || c.bcc);
    c.sender := coalesce(c.sender, envelope_sender);
    c.return_path := rtrim(split_part(envelope_sender, '<', -1), '>');
    RETURN c;
END $$;

-- Every address in whose name an email goes. Empty means the account's. Refuses a header that leaves doubt.
CREATE OR REPLACE FUNCTION senders_of(c contents) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    senders text[] := array_remove(ARRAY[c.sender, c.return_path], NULL);
    fields jsonb;
    name text;
    value text;
BEGIN
    IF c.raw IS NULL OR c.sender !~ '[,;("]|@.*@' AND (c.headers ?| '{Sender,Resent-From,Resent-Sender}') IS NOT TRUE THEN
        RETURN senders;
    END IF;
    -- Read again, since decoded names could pass for addresses.
    fields := header_fields(head_of(convert_from(substr(c.raw, 1, 300004), 'LATIN1')));
    FOREACH name IN ARRAY '{from,sender,resent-from,resent-sender}'::text[] LOOP
        CONTINUE WHEN NOT fields ? name;
        -- The header goes out as it is, and other programs may find an address in what we would take for a name.
        value := regexp_replace(fields ->> name, '"(?:[^"\\\n]|\\[^\n])*"|\([^()\\\n]*\)', '', 'g');
        IF value !~ '^[^@,;("\n]*@[^@,;("\n]*;?$' AND value !~ '^([^\s,;("]+) <\1>$' THEN
            PERFORM refuse('bad_address', 'raw', format('raw: %s could be read as more than one address. Give it once, '
                'with double quotes around a name that holds a comma, a semicolon, a bracket or @', initcap(name)));
        END IF;
        senders := senders || header_people(fields, name, true);
    END LOOP;
    RETURN senders;
END $$;

-- Reading an email's content from its columns.

-- Checks the content columns of an insert. For a revision `c` is the present content, which gives the values of
-- absent columns. There `[]` empties any column, since '' is what n8n inserts for a field that was left alone.
CREATE OR REPLACE FUNCTION read_content(given intents, c contents) RETURNS contents LANGUAGE plpgsql AS $$
DECLARE
    senders text[];
    emptied CONSTANT text := CASE WHEN c.id IS NOT NULL THEN '[]' END;
BEGIN
    IF c.raw IS NOT NULL THEN
        PERFORM refuse('bad_request', 'action', 'a raw message cannot be revised. Cancel it, and send a new one');
    ELSIF coalesce(octet_length(given.text_body), 0)::bigint + coalesce(octet_length(given.html_body), 0)
        + coalesce(octet_length(given.attachments), 0) > 70000000
    THEN
        PERFORM refuse('too_large', 'attachments', 'the bodies and attachments are over 70 MB together, counted as base64');
    ELSIF octet_length(given.subject) > 10000 OR octet_length(given.source) > 10000 THEN
        PERFORM refuse('too_large', CASE WHEN octet_length(given.subject) > 10000 THEN 'subject' ELSE 'source' END,
            'subject and source may each have at most 10,000 bytes');
    END IF;
    IF given.sender <> '' THEN
        senders := read_addresses('sender', given.sender);
        IF cardinality(senders) > 1 THEN
            PERFORM refuse('bad_address', 'sender', 'sender must be one address');
        END IF;
        c.sender := senders[1];
    END IF;
    c.recipients := CASE WHEN given.recipients <> '' THEN read_addresses('recipients', given.recipients)
                         ELSE coalesce(c.recipients, '{}') END;
    c.cc := CASE WHEN given.cc <> '' THEN read_addresses('cc', given.cc) ELSE coalesce(c.cc, '{}') END;
    c.bcc := CASE WHEN given.bcc <> '' THEN read_addresses('bcc', given.bcc) ELSE coalesce(c.bcc, '{}') END;
    c.reply_to := CASE WHEN given.reply_to <> '' THEN read_addresses('reply_to', given.reply_to)
                       ELSE coalesce(c.reply_to, '{}') END;
    IF given.raw <> '' THEN
        c := read_raw(given, c);
    END IF;
    IF cardinality(c.recipients) = 1 AND cardinality(c.cc) + cardinality(c.bcc) = 0 THEN
        c.people := ARRAY[bare(c.recipients[1])];
    ELSE
        c := keep_people(c, NULL);
        IF c.people IS NULL THEN
            PERFORM refuse('no_recipient', 'recipients', 'recipients is missing');
        ELSIF cardinality(c.people) > 1000 THEN
            PERFORM refuse('too_large', 'recipients', 'there are more than 1,000 recipients, cc and bcc together');
        END IF;
    END IF;
    c.source := coalesce(trimmed(given.source), c.source);
    IF c.raw IS NOT NULL THEN
        RETURN c;
    END IF;
    c.subject := CASE WHEN given.subject = emptied THEN NULL ELSE coalesce(one_line(given.subject), c.subject) END;
    IF given.text_body = emptied THEN
        c.text_body := NULL;
        given.text_body := NULL;
    END IF;
    IF given.html_body = emptied THEN
        c.html_body := NULL;
        given.html_body := NULL;
    END IF;
    IF given.text_body <> '' OR given.html_body <> '' THEN  -- as a pair, or a revision would keep half the old text
        c.text_body := unless_blank(given.text_body);
        c.html_body := unless_blank(given.html_body);
    END IF;
    IF given.headers <> '' THEN
        c.headers := read_headers(given.headers);
    END IF;
    IF given.attachments <> '' THEN
        SELECT * INTO c.attachments, c.attachment_bytes FROM read_attachments(given.attachments, c.html_body);
    END IF;
    c.size := coalesce(octet_length(c.text_body), 0) + coalesce(octet_length(c.html_body), 0);
    IF c.attachments IS NOT NULL THEN
        c.size := c.size + (SELECT sum((a ->> 'size')::integer) FROM jsonb_array_elements(c.attachments) a);
    ELSIF c.size = 0 AND c.subject IS NULL THEN
        PERFORM refuse('empty_message', 'text_body', 'the message is empty: give a subject, text_body, html_body or attachments');
    END IF;
    RETURN c;
END $$;

-- Each person once, where first named; and only those at `places` (from 0), if given.
CREATE OR REPLACE FUNCTION keep_people(c contents, places integer[]) RETURNS contents LANGUAGE plpgsql AS $$
DECLARE
    entries text[] := c.recipients || c.cc || c.bcc;
    to_end integer := cardinality(c.recipients);
    cc_end integer := to_end + cardinality(c.cc);
    person text COLLATE "C";
BEGIN
    c.people := NULL;
    c.recipients := '{}';
    c.cc := '{}';
    c.bcc := '{}';
    FOR n IN 1 .. cardinality(entries) LOOP
        person := bare(entries[n]);
        CONTINUE WHEN n - 1 <> ALL (places) OR person = ANY (c.people);
        c.people := c.people || person;
        IF n <= to_end THEN
            c.recipients := c.recipients || entries[n];
        ELSIF n <= cc_end THEN
            c.cc := c.cc || entries[n];
        ELSE
            c.bcc := c.bcc || entries[n];
        END IF;
        EXIT WHEN cardinality(c.people) > 1000;  -- which is refused
    END LOOP;
    RETURN c;
END $$;

-- Digests: what ties erasable content to the events.

CREATE OR REPLACE FUNCTION measured(value text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN coalesce(octet_length(value)::text || ':' || value, '0:');

CREATE OR REPLACE FUNCTION measured_people(entries text[]) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    people text := bare(entries[1]);
BEGIN
    IF cardinality(entries) > 1 THEN
        SELECT string_agg(person, ',' ORDER BY person COLLATE "C") INTO people
        FROM unnest(entries) entry, bare(entry) person;
    END IF;
    RETURN measured(people);
END $$;

CREATE OR REPLACE FUNCTION listed(entries text[]) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN cardinality(entries) > 0 THEN measured_people(entries) ELSE measured(NULL) END;

-- A field that was added after format 1. Absent, it adds nothing, so older digests stay as they were.
CREATE OR REPLACE FUNCTION optional(name text, value text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN value IS NOT NULL THEN measured(name) || measured(value) END;

-- Equal for the same message to the same people, however they are spelt. docs/audit.md gives the recipe.
CREATE OR REPLACE FUNCTION content_digest(salt uuid, channel text, c contents) RETURNS text LANGUAGE sql STABLE
    RETURN encode(salted(salt, concat(
        measured(channel), measured(c.sender), listed(c.recipients), listed(c.cc), listed(c.bcc), listed(c.reply_to),
        measured(c.subject), measured(c.headers::text), measured(c.attachments::text), measured(c.follows::text),
        measured(c.text_body), measured(c.html_body), optional('raw_digest', c.raw_digest))), 'hex');

-- Of the personal data that the content's digest leaves out.
CREATE OR REPLACE FUNCTION remainder_digest(salt uuid, key text, c contents) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
    entries text := array_to_string(c.recipients || c.cc || c.bcc || c.reply_to, E'\n');
BEGIN
    RETURN salted(salt, concat(measured(key), measured(c.source), measured(entries),
        optional('raw', encode(sha256(c.raw), 'hex')), optional('message_id', c.message_id),
        optional('return_path', c.return_path)));
END $$;

-- Of a revision's recipients with their names, in the order by which events refer to them.
CREATE OR REPLACE FUNCTION people_digest(salt uuid, c contents) RETURNS bytea LANGUAGE sql STABLE
    RETURN salted(salt, array_to_string(c.recipients || c.cc || c.bcc, E'\n'));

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

-- Requests: what people ask to be done with an email.

-- To insert into. The verdict appears on the row once a daemon has answered. A producer sees only its own rows.
CREATE OR REPLACE VIEW requests WITH (security_barrier) AS
SELECT key, action, reason, actor, request_key, digest, version, only_refused, id, email_id, at, login, verdict,
       detail, answered_at, NULL::text AS sender, NULL::text AS recipients, NULL::text AS cc, NULL::text AS bcc,
       NULL::text AS reply_to, NULL::text AS subject, NULL::text AS text_body, NULL::text AS html_body,
       NULL::text AS attachments, NULL::text AS headers, code, field
FROM (
    SELECT k.key, e.data ->> 'action' AS action, n.text AS reason, e.actor, n.label AS request_key,
           e.data ->> 'digest' AS digest, e.data ->> 'version' AS version, e.data ->> 'only_refused' AS only_refused,
           r.id, r.email_id, e.at, e.data ->> 'login' AS login, r.verdict, r.detail, r.answered_at,
           CASE r.verdict WHEN 'refused' THEN 'not_granted' END AS code,
           (SELECT a.data ->> 'field' FROM events a WHERE r.verdict = 'refused' AND a.email_id = r.email_id
              AND a.type = 'request_answered' AND a.data ->> 'request_id' = r.id::text LIMIT 1) AS field
    FROM request_states r JOIN events e USING (id) JOIN keys k ON k.email_id = r.email_id
    LEFT JOIN notes n ON n.event_id = r.id
    UNION ALL
    SELECT r.key, r.input ->> 'action', r.input ->> 'reason', coalesce(r.input ->> 'actor', e.actor),
           r.input ->> 'request_key', r.input ->> 'digest', r.input ->> 'version', r.input ->> 'only_refused',
           e.id, NULL, e.at, coalesce(r.input ->> 'login', e.actor), 'refused', coalesce(r.reason, 'erased'), e.at,
           e.data ->> 'cause', r.input ->> 'field'
    FROM events e LEFT JOIN refused_inputs r ON r.event_id = e.id
    WHERE e.type = 'refused' AND e.data ->> 'view' = 'requests'
) q
WHERE (SELECT reads_mail()) OR login = session_user;

CREATE OR REPLACE FUNCTION resend_key(key text, request_key text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN key || '/resend/' || request_key;

-- By key, even an erased one; by #12, unless that is a key, or by {{#12}}, which cannot be; or a continuation.
CREATE OR REPLACE FUNCTION find_email(name text) RETURNS bigint
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    id bigint := CASE WHEN name ~ '^(#[0-9]{1,18}|\{\{#[0-9]{1,18}\}\})$' THEN btrim(name, '{#}') END;
BEGIN
    RETURN coalesce((SELECT email_id FROM keys WHERE mark = key_mark(name)), (SELECT email_id FROM keys WHERE email_id = id),
                    (SELECT email_id FROM keys WHERE key = clean_key(name) LIMIT 1));
END $$;

CREATE OR REPLACE FUNCTION take_request() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    answer requests;
    given intents;
    sent_by text := acting_producer();
    k keys;
    base contents;
    c contents;
    repeat_mark uuid;
BEGIN
    answer.key := left(NEW.key, 2000);
    answer.action := translate(lower(trimmed(left(NEW.action, 100))), '- ', '__');
    answer.reason := trimmed(left(NEW.reason, 10001));
    answer.actor := coalesce(CASE WHEN sent_by IS NULL THEN one_line(left(NEW.actor, 200)) END, acting());
    answer.request_key := left(NEW.request_key, 2000);
    answer.digest := lower(trimmed(left(NEW.digest, 100)));
    answer.version := trimmed(left(NEW.version, 100));
    answer.only_refused := lower(trimmed(left(NEW.only_refused, 100)));
    answer.login := session_user;
    answer.at := clock_timestamp();
    SELECT NEW.sender, NEW.recipients, NEW.cc, NEW.bcc, NEW.reply_to, NEW.subject, NEW.text_body, NEW.html_body,
           NEW.attachments, NEW.headers
    INTO given.sender, given.recipients, given.cc, given.bcc, given.reply_to, given.subject, given.text_body,
         given.html_body, given.attachments, given.headers;
    SELECT * INTO k FROM keys WHERE email_id = (SELECT find_email(answer.key)) AND (sent_by IS NULL OR producer = sent_by)
    FOR KEY SHARE;
    BEGIN
        PERFORM check_may_request(sent_by, answer.action);
        IF answer.action IS NULL OR answer.action <> ALL (
            '{approve,cancel,reconcile,mark_sent,retry,abandon,revise,resend}')
        THEN
            PERFORM refuse('unknown_action', 'action',
                'action must be approve, cancel, reconcile, mark_sent, retry, abandon, revise or resend');
        ELSIF k.email_id IS NULL THEN
            PERFORM refuse('unknown_key', 'key', 'no email has that key');
        ELSIF answer.reason IS NULL AND answer.action IN ('mark_sent', 'retry', 'abandon', 'resend') THEN
            PERFORM refuse('no_reason', 'reason', answer.action || ' needs a reason');
        ELSIF length(answer.reason) > 10000 THEN
            PERFORM refuse('too_large', 'reason', 'reason is longer than 10,000 characters');
        ELSIF answer.version !~ '^\d{1,9}$' OR answer.digest !~ '^[0-9a-f]{8,64}$' THEN
            PERFORM refuse('bad_request', CASE WHEN answer.version !~ '^\d{1,9}$' THEN 'version' ELSE 'digest' END,
                'version must be a number, and digest at least 8 hex digits');
        ELSIF answer.only_refused <> ALL ('{true,t,yes,1,false,f,no,0}') THEN
            PERFORM refuse('bad_request', 'only_refused', 'only_refused must be true or false');
        ELSIF trimmed(answer.request_key) IS NULL AND answer.action IN ('retry', 'resend') THEN
            PERFORM refuse('no_request_key', 'request_key',
                answer.action || ' needs a request_key, so that a repeat sends nothing');
        ELSIF (answer.action = 'revise') <> (concat(given.sender, given.recipients, given.cc, given.bcc,
            given.reply_to, given.subject, given.text_body, given.html_body, given.attachments, given.headers) <> '')
        THEN
            PERFORM refuse('bad_request', 'action', 'revise needs new content, and no other action takes any');
        END IF;
        answer.request_key := CASE WHEN trimmed(answer.request_key) IS NOT NULL
                                   THEN read_key('request_key', answer.request_key) END;
        IF answer.action = 'resend' AND octet_length(resend_key(k.key, answer.request_key)) > 2000 THEN
            PERFORM refuse('too_large', 'request_key', 'the key and the request_key are too long together');
        ELSIF answer.action = 'revise' THEN
            SELECT * INTO base FROM contents WHERE id = (SELECT content_id FROM email_states WHERE id = k.email_id);
            IF base.id IS NOT NULL THEN
                c := read_content(given, base);
                c.digest := content_digest(k.salt, (SELECT channel FROM email_states WHERE id = k.email_id), c);
            END IF;
        END IF;
    EXCEPTION WHEN SQLSTATE 'SL001' THEN
        GET STACKED DIAGNOSTICS answer.code = MESSAGE_TEXT, answer.field = COLUMN_NAME, answer.detail = PG_EXCEPTION_DETAIL;
        answer.id := record_refusal('requests', answer.code, answer.detail,
            jsonb_strip_nulls(to_jsonb(answer)) || jsonb_strip_nulls(to_jsonb(shortened(given))));
        answer.verdict := 'refused';
        RETURN answer;
    END;
    answer.id := nextval('event_ids');
    answer.email_id := k.email_id;
    SELECT keyed(value, 'request', concat(k.mark, sent_by || '/', answer.action, ':', answer.request_key)) INTO repeat_mark
    FROM secret WHERE answer.request_key IS NOT NULL;
    INSERT INTO request_states VALUES (answer.id, k.email_id, repeat_mark) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN (SELECT r FROM requests r WHERE r.id = (
            SELECT s.id FROM request_states s WHERE s.request_mark = repeat_mark));
    END IF;
    IF c.digest IS NOT NULL THEN
        c.id := answer.id;
        INSERT INTO contents VALUES (c.*);
    END IF;
    PERFORM record_event('email', 'requested', answer.actor, json_build_object(
            'action', answer.action, 'login', answer.login, 'request_mark', hex(repeat_mark),
            'digest', answer.digest, 'version', answer.version::integer,
            'content_id', c.id, 'new_digest', c.digest, 'size', c.size, 'base_digest', base.digest,
            'people', cardinality(c.people),
            'people_digest', CASE WHEN c.digest IS NOT NULL THEN encode(people_digest(k.salt, c), 'hex') END,
            'resend_mark', CASE answer.action WHEN 'resend' THEN hex(key_mark(resend_key(k.key, answer.request_key))) END,
            'only_refused', nullif(answer.only_refused::boolean, false)),
        k.email_id, note => CASE WHEN NOT k.erased THEN answer.reason END,
        label => CASE WHEN NOT k.erased THEN answer.request_key END, id => answer.id);
    PERFORM pg_notify('sendledger_work', 'request');
    RETURN answer;
END $$;
CREATE OR REPLACE TRIGGER take INSTEAD OF INSERT ON requests FOR EACH ROW EXECUTE FUNCTION take_request();

-- The new email of a granted resend. `places` are the recipients to keep; null keeps all.
CREATE OR REPLACE FUNCTION create_resend(request_id bigint, places integer[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp AS $$
DECLARE
    original record;
    c contents;
BEGIN
    SELECT s.id, s.channel, coalesce(s.content_id, k.content_id) AS content_id, e.actor,
           resend_key(k.key, n.label) AS key, coalesce(ch.approval, false) AS held
    INTO STRICT original
    FROM events e JOIN notes n ON n.event_id = e.id JOIN keys k USING (email_id)
    JOIN email_states s ON s.id = e.email_id LEFT JOIN channels ch ON ch.name = s.channel
    WHERE e.id = request_id;
    SELECT * INTO STRICT c FROM contents WHERE id = original.content_id;
    IF record_intent(original.key, key_mark(original.key), original.channel, original.held,
                     keep_people(c, places), NULL, NULL, original.actor, resend_of => original.id) IS NULL
    THEN
        RAISE unique_violation USING MESSAGE = 'the key of the resend was taken a moment ago';
    END IF;
END $$;

-- Controls: suppressions and pauses.

-- Whether that changed anything. The row is locked before the event gets its id, so ids give the order.
CREATE OR REPLACE FUNCTION set_suppression(
    mark uuid, wanted boolean, cause text, address text, reason text, actor text
) RETURNS boolean LANGUAGE plpgsql SET search_path = sendledger, pg_temp AS $$
DECLARE
    recorded bigint;
BEGIN
    IF wanted THEN
        INSERT INTO suppressed VALUES (mark) ON CONFLICT DO NOTHING;
    ELSE
        DELETE FROM suppressed WHERE address_mark = mark;
    END IF;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    recorded := record_event('suppression', CASE WHEN wanted THEN 'suppressed' ELSE 'suppression_lifted' END, actor,
        json_build_object('address_mark', hex(mark), 'cause', CASE WHEN wanted THEN cause END, 'login', session_user),
        note => reason, label => address);
    UPDATE suppressed SET event_id = recorded WHERE address_mark = mark;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION take_suppression() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp AS $$
BEGIN
    NEW.action := coalesce(lower(trimmed(NEW.action)), 'add');
    NEW.actor := coalesce(one_line(left(NEW.actor, 200)), acting());
    BEGIN
        NEW.address := read_suppressed_address(NEW.address, NEW.action);
        IF NEW.action NOT IN ('add', 'lift') THEN
            PERFORM refuse('unknown_action', 'action', 'action must be add or lift');
        ELSIF trimmed(NEW.reason) IS NULL OR length(NEW.reason) > 10000 THEN
            PERFORM refuse('no_reason', 'reason', 'a reason is required, of at most 10,000 characters');
        END IF;
    EXCEPTION WHEN SQLSTATE 'SL001' THEN
        GET STACKED DIAGNOSTICS NEW.detail = PG_EXCEPTION_DETAIL;
        NEW.outcome := 'refused';
        RAISE WARNING 'sendledger refused a row of suppressions (%)', SQLERRM;
        RETURN NEW;
    END;
    NEW.outcome := CASE
        WHEN NOT set_suppression(address_mark(NEW.address), NEW.action = 'add', 'operator', NEW.address,
                                 trimmed(NEW.reason), NEW.actor) THEN 'unchanged'
        WHEN NEW.action = 'add' THEN 'added' ELSE 'lifted' END;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER take INSTEAD OF INSERT ON suppressions FOR EACH ROW EXECUTE FUNCTION take_suppression();

-- Whether that changed anything. A scope is all, account:NAME, channel:NAME, or restore.
CREATE OR REPLACE FUNCTION set_pause(scope text, wanted boolean, reason text DEFAULT NULL, actor text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp AS $$
DECLARE
    recorded bigint;
BEGIN
    IF scope = 'restore' AND NOT has_table_privilege(session_user, 'events'::regclass, 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = 'only `sendledger recover` sets or lifts the hold after a restore';
    ELSIF wanted AND (scope IS NULL OR scope NOT IN (
        SELECT unnest('{all,restore}'::text[]) UNION ALL SELECT 'account:' || name FROM accounts
        UNION ALL SELECT 'channel:' || name FROM channels))
    THEN
        RAISE invalid_parameter_value USING MESSAGE = format('there is no %s to pause', replace(scope, ':', ' '));
    ELSIF wanted THEN
        INSERT INTO paused VALUES (scope) ON CONFLICT DO NOTHING;
    ELSE
        DELETE FROM paused p WHERE p.scope = set_pause.scope;
        IF NOT FOUND THEN  -- resuming also ends the wait for a provider's sending limit
            UPDATE accounts SET held_until = NULL WHERE 'account:' || name = scope AND held_until > now();
        END IF;
    END IF;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    recorded := record_event('control', CASE WHEN wanted THEN 'paused' ELSE 'resumed' END,
        coalesce(one_line(left(actor, 200)), acting()), json_build_object('scope', scope, 'login', session_user),
        note => trimmed(left(reason, 10000)));
    UPDATE paused p SET event_id = recorded WHERE p.scope = set_pause.scope;
    PERFORM pg_notify('sendledger_work', 'send');
    RETURN true;
END $$;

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

-- The restore guard: whether the database may have gone back in time.

-- Changes with a restart or failover, and with a restore into a running server, which writes a new file.
CREATE OR REPLACE FUNCTION incarnation() RETURNS text LANGUAGE sql STABLE
    RETURN iso(pg_postmaster_start_time()) || ' ' || pg_relation_filepath('events'::regclass);

-- Changes with a failover or a move to another cluster, but not with a restart. Null where the server does not say.
CREATE OR REPLACE FUNCTION lineage() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN concat_ws(' ', (pg_control_system()).system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8),
                     current_setting('neon.timeline_id', true));
EXCEPTION WHEN OTHERS THEN  -- managed services withhold these functions, each with an error of its own
    RETURN NULL;
END $$;

-- An upgrade may rewrite tables, and must not look like a restore. A restart that no daemon has seen still counts.
UPDATE continuity SET lineage = lineage(), incarnation = CASE
    WHEN EXISTS (SELECT FROM installation i WHERE i.incarnation IS DISTINCT FROM incarnation())
    THEN 'earlier ' || split_part(incarnation(), ' ', 2) ELSE incarnation() END
WHERE incarnation IS NULL;

-- Whether a commit survives a crash. Neon turns fsync off, because it commits to storage servers and not to a disk.
CREATE OR REPLACE FUNCTION is_durable() RETURNS boolean LANGUAGE sql STABLE
    RETURN current_setting('fsync')::boolean
        OR concat(current_setting('neon.tenant_id', true), current_setting('neon.timeline_id', true)) <> '';

-- Why this daemon may send nothing now, or null. It names the last attempt that its witness holds.
CREATE OR REPLACE FUNCTION reason_to_hold(witnessed_email bigint, witnessed_version integer, witnessed_actor text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    i record;
BEGIN
    SELECT n.incarnation, n.quiet_until, c.incarnation AS noted,
           c.restarted_at IS NOT NULL OR EXISTS (SELECT FROM sendledger.stray_copies WHERE claimed) AS looking,
           ARRAY(SELECT scope FROM sendledger.paused) AS pauses,
           (SELECT actor || ' ' || type FROM sendledger.events
            WHERE email_id = witnessed_email AND version = witnessed_version) AS witnessed
    INTO i FROM sendledger.installation n, sendledger.continuity c;
    RETURN CASE
        WHEN witnessed_email IS NOT NULL AND i.witnessed IS DISTINCT FROM witnessed_actor || ' attempt_started'
            THEN 'forgotten'
        WHEN i.incarnation IS DISTINCT FROM sendledger.incarnation() OR i.noted IS DISTINCT FROM i.incarnation THEN 'restarted'
        WHEN clock_timestamp() < i.quiet_until THEN 'quiet'
        WHEN 'restore' = ANY (i.pauses) THEN 'restore'
        WHEN i.looking THEN 'quiet'
        WHEN NOT sendledger.is_durable() THEN 'fsync'
        WHEN 'all' = ANY (i.pauses) THEN 'all' END;
END $$;

-- An email and its continuations share the first 20 digits of their marks. With `digit` 0 this gives the least mark
-- that the family can have, and with f the greatest.
CREATE OR REPLACE FUNCTION family_bound(mark uuid, digit text) RETURNS uuid LANGUAGE sql IMMUTABLE
    RETURN rpad(left(hex(mark), 20), 32, digit)::uuid;

-- Stops all sending when an email is claimed whose copy was seen in a mailbox before its key was inserted. A check at
-- the insert would miss a producer whose transaction was already open during the search.
CREATE OR REPLACE FUNCTION notice_stray_claim() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM sendledger.stray_copies) THEN
        UPDATE sendledger.stray_copies s SET claimed = true FROM sendledger.keys k
        WHERE k.email_id = NEW.email_id
          AND s.mark BETWEEN sendledger.family_bound(k.mark, '0') AND sendledger.family_bound(k.mark, 'f');
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER stray_claim AFTER INSERT ON events FOR EACH ROW WHEN (NEW.type = 'claimed')
    EXECUTE FUNCTION notice_stray_claim();

-- Orders: what people told the ledger to stop, and a restore must not undo. Daemons witness them.
-- Retention is left out, because it erases again by itself.
CREATE OR REPLACE FUNCTION is_order(type text, data json) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN type IN ('cancelled', 'stop_noted', 'revised', 'erased', 'traces_erased', 'suppressed',
                    'suppression_lifted', 'paused', 'resumed', 'token_revoked')
        AND CASE WHEN type IN ('erased', 'traces_erased') THEN data ->> 'cause' IS DISTINCT FROM 'retention'
                 WHEN type IN ('paused', 'resumed') THEN data ->> 'scope' <> 'restore' ELSE true END;

-- At least the orders committed after the call that returned `last_seal`, or all if that is null; with none, one
-- row of nulls. Ids are not in commit order, but whatever was committed since is unsealed or in a later seal.
CREATE OR REPLACE FUNCTION new_orders(last_seal bigint, since timestamptz, but_by text)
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
        SELECT e.id, e.at, e.type,
               coalesce(e.data ->> 'address_mark', e.data ->> 'scope', e.data ->> 'fingerprint', f.data ->> 'mark'),
               f.data ->> 'channel', CASE e.type WHEN 'suppressed' THEN e.data ->> 'cause' END
        FROM (SELECT * FROM events e WHERE is_order(e.type, e.data) AND e.id >= least_id OFFSET 0) e
        LEFT JOIN LATERAL (SELECT data FROM events WHERE email_id = e.email_id AND version = 1 OFFSET 0) f ON true
        WHERE e.at > since AND e.actor <> but_by
    ) o ON true ORDER BY o.id;
END $$;

-- Sending: the fenced append, the queues and the budgets.

-- An email's events up to a version, as JSON: [[type, data, at], …].
CREATE OR REPLACE FUNCTION history(email bigint, up_to integer) RETURNS text LANGUAGE sql STABLE
    RETURN (SELECT json_agg(json_build_array(type, data, iso(at)) ORDER BY version)::text
            FROM events WHERE email_id = email AND version <= up_to);

-- Makes the email that a `continued` event names, unless it exists. It has the same content, for fewer people.
CREATE OR REPLACE FUNCTION create_continuation(parent_id bigint, continued json, actor text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = sendledger, pg_temp AS $$
DECLARE
    parent email_states;
    first_id bigint;
    c contents;
BEGIN
    SELECT * INTO STRICT parent FROM email_states WHERE id = parent_id;
    SELECT * INTO STRICT c FROM contents WHERE id = parent.content_id;
    first_id := coalesce(parent.continues, parent.id);
    PERFORM record_intent(
        concat((SELECT coalesce(key, '#' || first_id) FROM keys WHERE email_id = first_id), '/continued/',
               (SELECT count(*) + 1 FROM email_states WHERE continues = first_id)),
        (continued ->> 'mark')::uuid, parent.channel, false, c, NULL, (continued ->> 'expires_at')::timestamptz, actor,
        continues => first_id, places => ARRAY(SELECT json_array_elements_text(continued -> 'places')::integer));
END $$;

-- Appends decisions and writes their folded rows, each only if its email is still as expected.
-- A decision that starts an attempt must also find no request waiting, no pause and no suppression.
-- Returns the places of the decisions that went in. The settings keep one good plan at any size.
CREATE OR REPLACE FUNCTION append(
    actor text, decisions decision[], decided_events decided_event[], starting boolean, wake text[],
    witnessed_email bigint, witnessed_version integer, witnessed_actor text,
    OUT appended integer[], OUT clock timestamptz
) LANGUAGE plpgsql SET search_path = sendledger, pg_temp SET plan_cache_mode = force_generic_plan
  SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET enable_bitmapscan = off
  SET jit = off
AS $$
DECLARE
    blocked integer[] := '{}';
    continued decided_event;
BEGIN
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        PERFORM set_config('synchronous_commit', 'on', true);  -- lasts until the commit
    END IF;
    IF starting THEN
        IF reason_to_hold(witnessed_email, witnessed_version, witnessed_actor) IS NOT NULL THEN
            blocked := ARRAY(SELECT place FROM unnest(decisions) WHERE needs IS NOT NULL);
        ELSIF EXISTS (SELECT FROM request_states WHERE verdict IS NULL UNION ALL SELECT FROM paused
                      UNION ALL SELECT FROM suppressed)
        THEN
            blocked := ARRAY(
                SELECT d.place FROM unnest(decisions) d, string_to_table(d.needs, E'\n') need
                WHERE CASE WHEN strpos(need, '@') > 0
                           THEN EXISTS (SELECT FROM suppressed WHERE address_mark = address_mark(need))
                           ELSE EXISTS (SELECT FROM paused WHERE scope = need)
                             OR EXISTS (SELECT FROM request_states WHERE email_id = d.id AND verdict IS NULL) END);
        END IF;
    END IF;
    WITH moved AS (
        UPDATE email_states s
        SET version = d.version, state = d.state, queue = d.queue, due_at = d.due_at, deadline = d.deadline,
            owner = d.owner, detail = d.detail, next_step = d.next_step, attempts = d.attempts,
            claimed_at = d.claimed_at, updated_at = d.updated_at, content_id = d.content_id, digest = d.digest,
            provider_ref = d.provider_ref, reply_version = d.reply_version, delivery = d.delivery, folded = d.folded,
            places = d.places, refused = d.refused, suppressed = d.suppressed,
            refused_by_fallback = d.refused_by_fallback, review = d.review, review_at = d.review_at, hits = d.hits,
            on_unknown = d.on_unknown
        FROM unnest(decisions) d
        -- The time too, because a restored database gives out ids and versions again.
        WHERE s.id = d.id AND s.version = d.expected AND s.updated_at = d.expected_at AND d.place <> ALL (blocked)
        RETURNING d.place
    ), won AS (
        SELECT ARRAY(SELECT place FROM moved) AS places
    ), new AS (
        SELECT nextval('event_ids') AS id, e.* FROM unnest(decided_events) e
        WHERE e.place = ANY ((SELECT places FROM won)::integer[])
    ), recorded AS (
        INSERT INTO events
        SELECT id, email_id, at, version, 'email', type, actor, data, was, became, salted(salt, note) FROM new
    ), noted AS (
        INSERT INTO notes SELECT id, salt, note FROM new WHERE note IS NOT NULL
    ), listed AS (
        INSERT INTO unsealed SELECT min(id), array_agg(id) FROM new HAVING count(*) > 0
    )
    SELECT places INTO appended FROM won;
    IF starting AND cardinality(appended) < cardinality(decisions) THEN
        IF EXISTS (SELECT FROM unnest(decisions) WHERE needs IS NULL AND place <> ALL (appended)) THEN
            RAISE 'a result must be recorded before its connection starts another attempt';
        END IF;
    END IF;
    IF cardinality(wake) > 0 THEN  -- as it is whenever a continuation is made
        FOR continued IN SELECT * FROM unnest(decided_events) WHERE type = 'continued' AND place = ANY (appended) LOOP
            PERFORM create_continuation(continued.email_id, continued.data, actor);
        END LOOP;
        PERFORM pg_notify('sendledger_work', kind) FROM unnest(wake) kind;
    END IF;
    clock := clock_timestamp();
END $$;

-- A draft as the daemon encodes it. daemon/ledger/contents.py reads these columns by name.
CREATE OR REPLACE VIEW sendable AS
SELECT id, size, sender, recipients, cc, bcc, reply_to, subject, convert_to(text_body, 'UTF8') AS text_body,
       convert_to(html_body, 'UTF8') AS html_body, headers, attachments, attachment_bytes,
       raw, message_id, return_path, unconvertible
FROM contents;

-- Up to `wanted` emails that an account may claim, with their content unless it is large. A higher priority
-- goes first, and queues of one priority take turns. It passes over the ids in `skipped`, emails larger than
-- `most_bytes` if that is given, and those in `fallback_queues` that this account has refused.
-- `pick` is next; or, for the probe of a waiting account, the newest or a random one of the emails that were never
-- refused, or the refused one that has waited longest.
CREATE OR REPLACE FUNCTION due_emails(
    account text, queues text[], priorities integer[], fallback_queues text[], wanted integer, pick text,
    skipped bigint[], most_bytes integer, small_bytes integer,
    witnessed_email bigint, witnessed_version integer, witnessed_actor text
) RETURNS TABLE (
    id bigint, folded text, first_event text, created_at timestamptz, history text, suppressed text[],
    entries text[], content sendable
) LANGUAGE plpgsql STABLE SET search_path = sendledger, pg_temp SET plan_cache_mode = force_generic_plan
  SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET enable_bitmapscan = off
  SET jit = off
AS $$
DECLARE
    pauses text[] := ARRAY(SELECT scope FROM paused);
    passed_over bigint[] := skipped || ARRAY(SELECT email_id FROM request_states WHERE verdict IS NULL);
    any_suppressed boolean := EXISTS (SELECT FROM suppressed);
BEGIN
    IF 'account:' || account = ANY (pauses)
        OR EXISTS (SELECT FROM accounts WHERE name = account AND held_until > statement_timestamp())
        OR reason_to_hold(witnessed_email, witnessed_version, witnessed_actor) IS NOT NULL
    THEN
        RETURN;
    END IF;
    RETURN QUERY
    SELECT s.id, s.folded,
           CASE WHEN s.version = 1 THEN (SELECT data::text FROM events WHERE email_id = s.id AND version = 1) END,
           s.created_at, CASE WHEN s.folded IS NULL AND s.version > 1 THEN history(s.id, s.version) END,
           CASE WHEN any_suppressed THEN ARRAY(
               SELECT bare_address FROM unnest(c.recipients || c.cc || c.bcc) entry,
                                        rtrim(split_part(entry, '<', -1), '>') bare_address
               WHERE EXISTS (SELECT FROM sendledger.suppressed WHERE address_mark = address_mark(bare_address))) END,
           c.recipients || c.cc || c.bcc,
           (SELECT d FROM sendable d WHERE d.id = s.content_id AND d.size <= small_bytes)
    FROM (
        SELECT d.* FROM unnest(queues, priorities) q (name, priority), LATERAL (
            WITH due AS NOT MATERIALIZED (
                SELECT * FROM email_states e
                WHERE e.queue = q.name AND e.due_at <= statement_timestamp()
                  AND e.id <> ALL (passed_over) AND 'channel:' || e.channel <> ALL (pauses)
                  AND (e.refused_by_fallback IS DISTINCT FROM account OR q.name <> ALL (fallback_queues))
                  AND (most_bytes IS NULL OR (SELECT size FROM contents WHERE contents.id = e.content_id) <= most_bytes))
            SELECT e.id, e.version, e.folded, e.created_at, e.content_id, row_number() OVER () AS turn FROM (
                (SELECT * FROM due WHERE pick = 'next' ORDER BY due.due_at, due.id LIMIT wanted)
                UNION ALL
                (SELECT * FROM due WHERE pick = 'newest' AND reply_version IS NULL
                 ORDER BY due.due_at DESC, due.id DESC LIMIT wanted)
                UNION ALL
                (SELECT * FROM (SELECT * FROM due WHERE pick = 'random' AND reply_version IS NULL
                                ORDER BY due.due_at, due.id LIMIT 10000) sample ORDER BY random() LIMIT wanted)
                UNION ALL
                (SELECT * FROM due WHERE pick = 'refused' AND reply_version IS NOT NULL
                 ORDER BY due.due_at, due.id LIMIT wanted)) e
            WHERE q.name <> ALL (pauses)) d
        ORDER BY q.priority DESC, d.turn LIMIT wanted
    ) s LEFT JOIN contents c ON c.id = s.content_id;
END $$;

-- Grants the first so many of some submissions from an account's budget, and says how long to wait for more.
-- `wanted` has the number of recipients that each is charged for. The wait is null once a cap is spent.
-- The rate counts submissions, or with `by_recipient` those recipients. A rate or cap of 0 is no limit.
-- The day is the last 24 hours.
-- Each of `reserving` has its `reserved` emails, of one recipient each, kept from the others. `share` is the
-- submissions' channel if it is one of those, and else ''.
CREATE OR REPLACE FUNCTION take_budget(
    name text, share text, wanted integer[], rate double precision, by_recipient boolean,
    cap integer, recipient_cap integer, reserving text[], reserved integer[],
    OUT granted integer, OUT wait_seconds double precision
) LANGUAGE plpgsql SET search_path = sendledger, pg_temp AS $$
DECLARE
    slot timestamptz;
    moment timestamptz;
    spent record;
    unspent record;
BEGIN
    SELECT next_slot_at INTO slot FROM accounts a WHERE a.name = take_budget.name FOR NO KEY UPDATE;
    moment := clock_timestamp();
    DELETE FROM budget_spent WHERE account = name AND minute < moment - interval '24 hours 1 minute';
    SELECT coalesce(sum(emails), 0) AS emails, coalesce(sum(recipients), 0) AS recipients INTO spent
    FROM budget_spent WHERE account = name;
    SELECT coalesce(sum(emails) FILTER (WHERE channel = share), 0) AS own,
           coalesce(sum(emails) FILTER (WHERE channel <> share), 0) AS others INTO unspent
    FROM (SELECT r.channel, greatest(0, r.emails - (SELECT coalesce(sum(b.emails), 0) FROM budget_spent b
                                                    WHERE b.account = name AND b.channel = r.channel)) AS emails
          FROM unnest(reserving, reserved) r (channel, emails)) reservations;
    SELECT count(*) INTO granted
    FROM (SELECT n, sum(people) OVER (ORDER BY n) AS people FROM unnest(wanted) WITH ORDINALITY w (people, n)) so_far
    WHERE (cap = 0 OR spent.emails + n + CASE WHEN n > unspent.own THEN unspent.others ELSE 0 END <= cap)
      AND (recipient_cap = 0
           OR spent.recipients + people + CASE WHEN people > unspent.own THEN unspent.others ELSE 0 END <= recipient_cap
           OR (n = 1 AND spent.recipients <= 0));  -- or an email with more recipients than the cap could never go
    wait_seconds := CASE WHEN granted > 0 THEN 0 END;
    IF rate > 0 AND granted > 0 THEN
        slot := greatest(slot, moment - interval '50 milliseconds');  -- time unused is not saved up for a burst
        SELECT count(*), slot + make_interval(secs => coalesce(sum(cost), 0) / rate) INTO granted, slot
        FROM (SELECT cost, sum(cost) OVER (ORDER BY n) - cost AS ahead
              FROM unnest(wanted[:granted]) WITH ORDINALITY w (people, n),
                   LATERAL (SELECT CASE WHEN by_recipient THEN people ELSE 1 END) c (cost)) line
        WHERE ahead <= extract(epoch FROM moment - slot) * rate;
        UPDATE accounts a SET next_slot_at = slot WHERE a.name = take_budget.name;
        wait_seconds := greatest(0, extract(epoch FROM slot - moment));
    END IF;
    IF granted > 0 THEN
        INSERT INTO budget_spent
        VALUES (name, date_trunc('minute', moment), granted, (SELECT sum(people) FROM unnest(wanted[:granted]) people),
                share)
        ON CONFLICT (account, minute, channel) DO UPDATE
        SET emails = budget_spent.emails + excluded.emails, recipients = budget_spent.recipients + excluded.recipients;
    END IF;
END $$;

-- Attention: the mail that failed lately, and that nobody has put right.

CREATE INDEX IF NOT EXISTS email_states_failed ON email_states (updated_at)
    WHERE state IN ('rejected', 'expired') OR delivery = 'bounced' OR (state = 'partial' AND refused IS NOT NULL);

-- A row for each kind of failure since a time: rejected, expired, partial, dropped or refused. It looks at the
-- `most` latest emails and the `most` latest refusals, and `capped` says that there were more. It runs with the
-- owner's rights so that an auditor gets the counts, though not the refused keys that they depend on.
CREATE OR REPLACE FUNCTION recent_failures(since timestamptz, most integer)
RETURNS TABLE (kind text, failures bigint, earliest timestamptz, latest timestamptz, capped boolean)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off
AS $$ BEGIN
    RETURN QUERY
    WITH failed AS MATERIALIZED (
        SELECT id, state, refused FROM email_states s
        WHERE (state IN ('rejected', 'expired') OR delivery = 'bounced' OR (state = 'partial' AND refused IS NOT NULL))
          AND updated_at > since AND (state <> 'rejected' OR 'suppression' IS DISTINCT FROM (  -- which is on purpose
              SELECT data ->> 'stage' FROM events WHERE email_id = s.id AND version IS NOT NULL AND type = 'not_accepted'
              ORDER BY version DESC LIMIT 1))
        ORDER BY updated_at DESC LIMIT most
    )
    SELECT CASE WHEN s.state IN ('rejected', 'expired') THEN s.state COLLATE "default"
                WHEN e.left_out_at IS NOT NULL THEN 'partial' ELSE 'dropped' END,
           count(*), min(f.at), max(f.at), (SELECT count(*) = most FROM failed)
    FROM failed s, LATERAL (
        -- A bounce with one of these statuses says that the address does not exist, which needs nobody.
        SELECT max(at) FILTER (WHERE became IN ('rejected', 'expired') OR (
                   type = 'delivery_reported' AND data ->> 'kind' IN ('soft_bounce', 'hard_bounce')
                   AND coalesce(data ->> 'status', '') !~ '^5\.1\.(1|2|3|6|10)$')) AS failed_at,
               max(at) FILTER (WHERE became = 'partial' AND s.refused IS NOT NULL) AS left_out_at,
               max(at) FILTER (WHERE type = 'resend_ordered') AS resent_at
        FROM events WHERE email_id = s.id AND version IS NOT NULL) e,
        LATERAL (SELECT greatest(e.failed_at, e.left_out_at) AS at) f
    WHERE f.at > greatest(since, e.resent_at)
    GROUP BY 1;

    RETURN QUERY
    WITH inserts AS MATERIALIZED (
        SELECT id, at, data FROM (SELECT * FROM events WHERE type = 'refused' ORDER BY id DESC LIMIT most) e
        WHERE at > since
    )
    SELECT 'refused', count(*), min(r.at), max(r.at), (SELECT count(*) = most FROM inserts)
    FROM inserts r
    WHERE r.data ->> 'view' = 'intents' AND (r.data ->> 'cause' = 'other_recipients' OR NOT EXISTS (
        -- The same key was taken afterwards.
        SELECT FROM events e
        WHERE e.email_id = (SELECT email_id FROM keys
                            WHERE mark = (SELECT key_mark(key) FROM refused_inputs WHERE event_id = r.id))
          AND e.type || '' IN ('intent_recorded', 'intent_repeated') AND e.id + 0 > r.id OFFSET 0))
    HAVING count(*) > 0;
END $$;

-- Search: finding emails by the start of any word.
--
-- A *phrase* is the text from the start of a word to the next space: ana@example.com has the phrases
-- ana-example-com-, example-com- and com-. A search term matches the phrases that begin with it.
--
-- The emails are indexed in *blocks* of 4,096 ids. A block's phrases are sorted and cut into *pages*, and each page
-- has a bitmap of its emails. So a term that a million emails match costs a few thousand bitmaps, and a rare one
-- costs a page in each block. Pages that hold one and the same phrase are merged, and keep only their bitmap.
-- Postgres's own text indexes would visit every match, and would slow each insert.
--
-- Intake does nothing for the index. The sealer notes new and revised emails in search_backlog, a daemon indexes
-- their blocks when it has time, and until then a search reads those emails themselves.

CREATE TABLE IF NOT EXISTS search_pages (
    block bigint,
    private boolean,  -- false: an auditor may read these phrases
    number integer,
    last_phrase text COLLATE "C" NOT NULL,
    first_phrase text COLLATE "C" NOT NULL,
    emails bit(4096) NOT NULL,  -- a bit for each email of the block that is on this page
    places smallint[] NOT NULL,  -- for each phrase, its email's place in the block
    phrases text[] COLLATE "C" NOT NULL,  -- sorted
    PRIMARY KEY (block, private, last_phrase, number)
) WITH (toast_tuple_target = 8000);
ALTER TABLE search_pages ALTER last_phrase SET STATISTICS 0, ALTER first_phrase SET STATISTICS 0,
    ALTER emails SET STATISTICS 0, ALTER places SET STATISTICS 0, ALTER phrases SET STATISTICS 0;

-- The emails that are new or changed since their block was last indexed.
CREATE TABLE IF NOT EXISTS search_backlog (
    block bigint,
    event_id bigint,  -- one of the events that added this row
    email_ids bigint[] NOT NULL,
    PRIMARY KEY (block, event_id)
);
-- After an upgrade, all of them are.
INSERT INTO search_backlog SELECT email_id / 4096, 0, array_agg(email_id) FROM keys
WHERE NOT EXISTS (SELECT FROM search_pages) GROUP BY 1 ON CONFLICT DO NOTHING;

-- Text as it is compared: in lower case, without accents, and with a dash in place of punctuation.
-- A # is a word, and so is each character of the scripts that put no spaces between words.
CREATE OR REPLACE FUNCTION search_spelling(value text) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$ BEGIN
    IF octet_length(value) > length(value) THEN
        value := regexp_replace(lower(normalize(value, NFKD) COLLATE "default"),
                                '[\u00ad\u0300-\u036f\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]', '', 'g');
        IF value ~ '[\u00c0-\u042f\u03c2]' THEN  -- the capitals are for a database whose locale is C
            value := replace(translate(value, 'øłđıςÆŒÞØŁĐΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣΤΥΦΧΨΩАБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЪЫЬЭЮЯЄІЈЉЊ',
                                              'oldiσæœþoldαβγδεζηθικλμνξοπρστυφχψωабвгдежзиклмнопрстуфхцчшщъыьэюяєіјљњ'),
                             'ß', 'ss');
        END IF;
        value := regexp_replace(value, '[\u0e00-\u0eff\u3040-\u9fff]', '-\&-', 'g');
    END IF;
    RETURN regexp_replace(
        replace(lower(value COLLATE "C"), '#', '-#-'),
        '[^ #0-9a-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u1fff\u2c00-\u2dff\u3040-\ud7ff\U00020000-\U0003ffff]+', '-', 'g');
END $$;

-- Each ends in $, so that none equals a term. They are cut short, as daemon/search/terms.py cuts terms.
CREATE OR REPLACE FUNCTION phrases(value text) RETURNS SETOF text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    rest text;
BEGIN
    FOREACH rest IN ARRAY string_to_array(sendledger.search_spelling(value), ' ') LOOP
        rest := ltrim(rtrim(rest, '-') || '-', '-');
        WHILE rest <> '' LOOP
            RETURN NEXT left(rest, 64) || '$';
            rest := substr(rest, strpos(rest, '-') + 1);
        END LOOP;
    END LOOP;
END $$;

-- Whether `value` has a phrase for each of the terms. It gives what the index would, from the text itself.
CREATE OR REPLACE FUNCTION has_terms(value text, terms text[]) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    term text;
BEGIN
    IF octet_length(value) = length(value) AND strpos(lower(value COLLATE "C"), split_part(terms[1], '-', 1)) = 0 THEN
        RETURN false;  -- most end here, before the slower work
    END IF;
    value := '-' || replace(sendledger.search_spelling(value), ' ', '- -') || '-';
    FOREACH term IN ARRAY terms LOOP
        IF strpos(value, '-' || term) = 0 THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- What each email is found by. Labels are matched whole, and hold no personal data.
CREATE OR REPLACE VIEW search_texts AS
SELECT s.id, ARRAY['=channel:' || s.channel, '=producer:' || k.producer, '=digest:' || left(s.digest, 12)] AS labels,
       shown.key AS open_text,
       CASE WHEN (SELECT reads_mail()) THEN concat_ws(' ',
           nullif(k.key, shown.key), c.subject, c.source, c.sender, c.message_id, named.people,
           CASE WHEN strpos(named.people, 'xn--') > 0 THEN array_to_string(c.people, ' ') END,
           CASE WHEN c.attachments IS NOT NULL THEN
               (SELECT string_agg(file ->> 'filename', ' ') FROM jsonb_array_elements(c.attachments) file) END)
       END AS private_text
FROM email_states s
CROSS JOIN LATERAL (SELECT key, content_id, producer FROM keys WHERE email_id = s.id OFFSET 0) k
CROSS JOIN LATERAL (SELECT masked(k.key) AS key OFFSET 0) shown
LEFT JOIN LATERAL (SELECT subject, source, sender, recipients, cc, bcc, reply_to, people, attachments, message_id
                   FROM contents WHERE id = coalesce(s.content_id, k.content_id) OFFSET 0) c ON true
CROSS JOIN LATERAL (SELECT array_to_string(c.recipients || c.cc || c.bcc || c.reply_to, ' ') AS people OFFSET 0) named;

-- The indexed emails that have a phrase which begins with `term`, as bitmaps and as single places. A page that holds
-- only such phrases gives its bitmap. It runs with the owner's rights, so that an auditor can search the open phrases.
CREATE OR REPLACE FUNCTION look_up_term(term text, blocks bigint[], with_private boolean)
RETURNS TABLE (block bigint, emails bit(4096), places smallint[])
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = sendledger, pg_temp SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
    SELECT b.block, found.*
    FROM (SELECT term COLLATE "C" AS low, term COLLATE "C" || chr(1114111) AS high OFFSET 0) bounds,
    unnest(blocks) b (block),
    (SELECT false UNION ALL SELECT true WHERE with_private AND has_table_privilege(session_user, 'contents', 'SELECT'))
        k (private),
    LATERAL (
        SELECT bit_or(emails) FILTER (WHERE first_phrase >= low),
               max(places[width_bucket(low, phrases) + 1 :]) FILTER (WHERE first_phrase < low)
        FROM search_pages p WHERE p.block = b.block AND p.private = k.private AND last_phrase >= low AND last_phrase < high
        HAVING count(*) > 0
        UNION ALL
        SELECT NULL, places[width_bucket(low, phrases) + 1 : width_bucket(high, phrases)]
        FROM (SELECT * FROM search_pages p WHERE p.block = b.block AND p.private = k.private AND last_phrase >= high
              ORDER BY last_phrase, number LIMIT 1) next
        WHERE first_phrase < high) found (emails, places)
    WHERE found.emails IS NOT NULL OR found.places <> '{}'
$$;

CREATE OR REPLACE FUNCTION changes_search_text(type text) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN type IN ('intent_recorded', 'intent_recovered', 'revised');

-- The emails about which the index may be out of date.
CREATE OR REPLACE VIEW unindexed AS
SELECT unnest(email_ids) AS id FROM search_backlog
UNION ALL
SELECT email_id FROM events
WHERE id BETWEEN (SELECT min(first_event_id) FROM unsealed) AND (SELECT max(id) FROM events) AND changes_search_text(type);

CREATE OR REPLACE FUNCTION block_bit(place integer) RETURNS bit(4096) LANGUAGE sql IMMUTABLE
    RETURN set_bit(B'0'::bit(4096), place, 1);

-- Held while a block is written, so that no indexer stores what an erasure has just removed.
CREATE OR REPLACE FUNCTION lock_block(block bigint) RETURNS void LANGUAGE sql
    RETURN pg_advisory_xact_lock(1936482664, (block % 2147483647)::integer);

CREATE OR REPLACE FUNCTION index_block(wanted bigint) RETURNS void LANGUAGE plpgsql
SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off SET work_mem = '32MB' AS $$ BEGIN
    PERFORM lock_block(wanted);
    DELETE FROM search_backlog WHERE block = wanted;  -- first, so that what arrives from now on stays there
    DELETE FROM search_pages WHERE block = wanted;
    INSERT INTO search_pages
    SELECT wanted, private, min(number), last_phrase, first_phrase, bit_or(emails),
           CASE WHEN count(*) = 1 THEN max(places) ELSE '{}' END, CASE WHEN count(*) = 1 THEN max(phrases) ELSE '{}' END
    FROM (
        SELECT private, number, max(phrase), min(phrase), bit_or(block_bit(place)), array_agg(place), array_agg(phrase)
        FROM (SELECT p.*, (t.id % 4096)::smallint AS place,
                     (row_number() OVER (ORDER BY private, phrase) - 1) / 128 AS number
              FROM search_texts t, LATERAL (
                  SELECT false, unnest(labels) COLLATE "C" || ' $'
                  UNION ALL SELECT false, phrases(open_text) COLLATE "C"
                  UNION ALL SELECT true, phrases(private_text) COLLATE "C") p (private, phrase)
              WHERE t.id BETWEEN wanted * 4096 AND wanted * 4096 + 4095 AND phrase IS NOT NULL
              ORDER BY private, phrase) sorted
        GROUP BY private, number) pages (private, number, last_phrase, first_phrase, emails, places, phrases)
    GROUP BY private, last_phrase, first_phrase;
END $$;

-- Takes an erased email's phrases out of the index in the erasure's own transaction, and leaves its labels.
CREATE OR REPLACE FUNCTION follow_keys() RETURNS trigger LANGUAGE plpgsql
SET search_path = sendledger, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    gone record;
BEGIN
    FOR gone IN
        SELECT email_id / 4096 AS block, bit_or(block_bit((email_id % 4096)::integer)) AS emails
        FROM changed WHERE erased GROUP BY 1 ORDER BY 1
    LOOP
        PERFORM lock_block(gone.block);
        WITH touched AS (
            DELETE FROM search_pages WHERE block = gone.block AND emails & gone.emails <> B'0'::bit(4096) RETURNING *
        )
        INSERT INTO search_pages
        SELECT block, private, number, kept.* FROM touched, LATERAL (
            SELECT max(phrase), min(phrase), bit_or(block_bit(place)), array_agg(place), array_agg(phrase)
            FROM unnest(phrases, places) entry (phrase, place)
            WHERE get_bit(gone.emails, place) = 0 OR starts_with(phrase, '=') HAVING count(*) > 0
            UNION ALL
            SELECT last_phrase, first_phrase, rest, places, phrases
            FROM (SELECT CASE WHEN starts_with(last_phrase, '=') THEN emails ELSE emails & ~gone.emails END) bits (rest)
            WHERE phrases = '{}' AND rest <> B'0'::bit(4096)) kept;
    END LOOP;
    -- The other change to a key: a repeat brings back the text that a restore lost.
    INSERT INTO search_backlog SELECT email_id / 4096, content_id, ARRAY[email_id] FROM changed
    WHERE NOT erased AND content_id IS NOT NULL ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER search AFTER UPDATE ON keys REFERENCING NEW TABLE AS changed
    EXECUTE FUNCTION follow_keys();

-- Roles and their rights.

-- They cannot log in: GRANT one to each login. Without CREATEROLE an administrator creates them, and
-- `sendledger migrate` then grants their rights.
CREATE OR REPLACE FUNCTION grant_rights() RETURNS void LANGUAGE plpgsql SET search_path = sendledger, pg_temp AS $$
DECLARE
    role text;
    statement text;
BEGIN
    REVOKE ALL ON ALL FUNCTIONS IN SCHEMA sendledger FROM PUBLIC;
    FOREACH role IN ARRAY '{sendledger_producer,sendledger_auditor,sendledger_operator,sendledger_daemon}'::text[] LOOP
        BEGIN
            IF to_regrole(role) IS NULL THEN
                EXECUTE format('CREATE ROLE %I NOLOGIN', role);
            END IF;
        EXCEPTION WHEN duplicate_object OR unique_violation THEN NULL;  -- made at this moment, for another database
        WHEN insufficient_privilege THEN RETURN;
        END;
        EXECUTE format('GRANT USAGE ON SCHEMA sendledger TO %I', role);
    END LOOP;

    GRANT SELECT, INSERT ON intents TO sendledger_producer, sendledger_operator, sendledger_daemon;
    GRANT SELECT (format) ON installation TO sendledger_producer;
    GRANT EXECUTE ON FUNCTION lookup, progress, acting_producer, resume_after
        TO sendledger_producer, sendledger_auditor, sendledger_operator;
    -- These views hold a producer to its own emails, and call these functions.
    GRANT SELECT ON outcomes, requests TO sendledger_producer;
    GRANT EXECUTE ON FUNCTION hex, is_outcome, masked, reads_mail, planned_to_read_mail TO sendledger_producer;

    -- Nothing that an auditor may read holds an address.
    GRANT SELECT ON installation, events, unsealed, seals, channels, daemons, duties, accounts, budget_spent,
        watermarks, email_states, request_states, paused, suppressed, notices, tallies, emails, outcomes, totals,
        checkpoints, objections, recovered_orders, continuity, stray_copies, producers, retention_periods
        TO sendledger_auditor, sendledger_operator, sendledger_daemon;
    GRANT SELECT (mark, email_id, content_id, erased, producer) ON keys TO sendledger_auditor;
    REVOKE SELECT (key) ON keys FROM sendledger_auditor;  -- format 1 granted it
    GRANT EXECUTE ON FUNCTION key_mark, find_email, recent_failures TO sendledger_auditor, sendledger_operator;

    GRANT SELECT ON search_texts, unindexed TO sendledger_auditor;
    GRANT EXECUTE ON FUNCTION look_up_term TO sendledger_auditor, sendledger_operator;

    GRANT SELECT ON keys, contents, notes, refused_inputs, cursors TO sendledger_operator, sendledger_daemon;
    GRANT INSERT ON requests TO sendledger_producer, sendledger_operator, sendledger_daemon;
    GRANT INSERT ON suppressions TO sendledger_operator, sendledger_daemon;
    GRANT EXECUTE ON FUNCTION set_pause, address_mark TO sendledger_operator;

    -- The daemon may add to the record and erase personal data, but not rewrite history.
    GRANT INSERT ON events, seals, notes, keys TO sendledger_daemon;
    GRANT UPDATE (key, salt, content_id, erased) ON keys TO sendledger_daemon;
    GRANT UPDATE (incarnation, quiet_until) ON installation TO sendledger_daemon;
    GRANT DELETE ON contents, notes, refused_inputs TO sendledger_daemon;
    GRANT INSERT, UPDATE ON checkpoints TO sendledger_daemon;
    GRANT SELECT, INSERT, UPDATE (revoked_at) ON tokens TO sendledger_daemon;
    GRANT USAGE ON ALL SEQUENCES IN SCHEMA sendledger TO sendledger_daemon;

    FOR statement IN
        -- Every other table is the daemon's working state.
        SELECT format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO sendledger_daemon', oid::regclass)
        FROM pg_class WHERE relnamespace = 'sendledger'::regnamespace AND relkind = 'r' AND relname <> ALL (
            '{installation,secret,events,seals,keys,contents,notes,refused_inputs,checkpoints,tokens}')
        UNION ALL
        SELECT format('GRANT SELECT ON %s TO sendledger_operator, sendledger_daemon', oid::regclass)
        FROM pg_class WHERE relnamespace = 'sendledger'::regnamespace AND relkind = 'v'
        UNION ALL
        -- A function that runs with its caller's rights gives nobody more than they had.
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO sendledger_daemon%s', oid::regprocedure,
                      CASE WHEN NOT prosecdef THEN ', sendledger_auditor, sendledger_operator' END)
        FROM pg_proc WHERE pronamespace = 'sendledger'::regnamespace AND prorettype <> 'trigger'::regtype
                       AND proname <> 'grant_rights'
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
SELECT grant_rights();
