-- Every event of every stream. Times are milliseconds since 1970.
CREATE TABLE ferrybus_events (
    -- The order of inserts, which is not the order of commits.
    arrival        bigint GENERATED ALWAYS AS IDENTITY,
    -- The order that projections see. It is given after the commit, so it has no gap to fill later.
    position       bigint,
    version        bigint NOT NULL,
    recorded_at    bigint NOT NULL,
    type_version   bigint NOT NULL,
    aggregate      text COLLATE "C" NOT NULL,
    aggregate_id   text COLLATE "C" NOT NULL,
    id             text NOT NULL,
    type           text NOT NULL,
    causation_id   text,
    correlation_id text,
    user_id        text,
    -- JSON, as it was written: jsonb would refuse \u0000.
    data           text NOT NULL,
    PRIMARY KEY (aggregate, aggregate_id, version)
);
CREATE INDEX ferrybus_events_unnumbered ON ferrybus_events (arrival) WHERE position IS NULL;
CREATE UNIQUE INDEX ferrybus_events_position ON ferrybus_events (position) WHERE position IS NOT NULL;

-- One row: the last position that was given.
CREATE TABLE ferrybus_events_head (position bigint NOT NULL);
INSERT INTO ferrybus_events_head VALUES (0);

-- Gives positions to the oldest committed events that have none, and says how many it gave.
-- The update's snapshot is taken once the head is locked. The settings rule out scans of the whole table.
CREATE FUNCTION ferrybus_events_number(most bigint) RETURNS bigint LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    head bigint;
    given bigint;
BEGIN
    PERFORM FROM ferrybus_events WHERE position IS NULL ORDER BY arrival LIMIT 1;
    IF NOT FOUND THEN
        RETURN 0;
    END IF;
    SELECT position INTO head FROM ferrybus_events_head FOR UPDATE;
    UPDATE ferrybus_events AS event SET position = head + oldest.place
    FROM (
        SELECT ctid AS address, row_number() OVER (ORDER BY arrival) AS place
        FROM ferrybus_events WHERE position IS NULL ORDER BY arrival LIMIT most
    ) AS oldest WHERE event.ctid = oldest.address;
    GET DIAGNOSTICS given = ROW_COUNT;
    UPDATE ferrybus_events_head SET position = head + given;
    RETURN given;
END $$;

-- A cache: any row may be deleted.
CREATE TABLE ferrybus_snapshots (
    aggregate    text COLLATE "C" NOT NULL,
    aggregate_id text COLLATE "C" NOT NULL,
    -- The version of the code that made it.
    format       bigint NOT NULL,
    version      bigint NOT NULL,
    taken_at     bigint NOT NULL,
    state        text NOT NULL,
    PRIMARY KEY (aggregate, aggregate_id, format)
);

-- For each projection, the tables that serve, and those that are being built.
CREATE TABLE ferrybus_projections (
    generation bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name       text NOT NULL,
    version    bigint NOT NULL,
    is_inline  bigint NOT NULL,
    is_live    bigint NOT NULL,
    -- Every event up to here is in its tables.
    position   bigint NOT NULL,
    -- Their names, with commas between.
    tables     text NOT NULL,
    -- Why it cannot go on.
    error      text,
    UNIQUE (name, is_live)
);

-- How far an inline projection is in each stream.
CREATE TABLE ferrybus_projected (
    generation   bigint NOT NULL,
    aggregate    text COLLATE "C" NOT NULL,
    aggregate_id text COLLATE "C" NOT NULL,
    version      bigint NOT NULL,
    -- What `version` was before its last change.
    previous     bigint NOT NULL,
    PRIMARY KEY (generation, aggregate, aggregate_id)
);
