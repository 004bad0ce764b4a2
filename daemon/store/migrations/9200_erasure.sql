SET LOCAL search_path = sendledger, pg_temp;

-- So that request_states is rebuilt in one short transaction, however long the history.
CREATE INDEX events_of_request ON events (id) WHERE type = 'requested';
