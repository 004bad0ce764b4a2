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
