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
