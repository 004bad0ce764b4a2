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
