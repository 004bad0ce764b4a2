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
