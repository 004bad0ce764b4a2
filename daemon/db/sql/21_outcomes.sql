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
