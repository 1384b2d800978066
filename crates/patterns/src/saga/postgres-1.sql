-- Each instance of each saga, finished ones too. Times are milliseconds since 1970.
CREATE TABLE ferrybus_sagas (
    -- A UUID, which the ids of its commands start with.
    uid        text COLLATE "C" PRIMARY KEY,
    name       text NOT NULL,
    -- The application's id.
    id         text NOT NULL,
    version    bigint NOT NULL,
    -- running, compensating, parked, completed or aborted.
    status     text NOT NULL,
    step       text NOT NULL,
    failures   bigint NOT NULL,
    -- JSON: what it is doing at its step.
    progress   text NOT NULL,
    -- JSON: the application's data.
    data       text NOT NULL,
    -- JSON: a reply or an operator's word, waiting for an orchestrator that knows this version.
    signal     text,
    -- Packed headers: the correlation id and trace that it began in.
    origin     bytea NOT NULL,
    -- The number of entries in its history.
    entries    bigint NOT NULL,
    started_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    due_at     bigint,
    UNIQUE (name, id)
);
CREATE INDEX ferrybus_sagas_due ON ferrybus_sagas (name, version, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ferrybus_sagas_unfinished ON ferrybus_sagas (uid) WHERE status IN ('running', 'compensating', 'parked');

CREATE TABLE ferrybus_saga_history (
    uid    text NOT NULL REFERENCES ferrybus_sagas ON DELETE CASCADE,
    number bigint NOT NULL,
    at     bigint NOT NULL,
    step   text NOT NULL,
    what   text NOT NULL,
    detail text NOT NULL,
    PRIMARY KEY (uid, number)
);

CREATE TABLE ferrybus_saga_definitions (
    name    text NOT NULL,
    version bigint NOT NULL,
    -- JSON: what must not change while the version stays.
    shape   text NOT NULL,
    mermaid text NOT NULL,
    PRIMARY KEY (name, version)
);

-- What a participant has answered to each command.
CREATE TABLE ferrybus_saga_answers (
    command_id text PRIMARY KEY,
    -- done, refused or skipped; `forbidden` if its compensation came first; `running` before the commit.
    outcome    text NOT NULL,
    -- JSON.
    reply      text,
    expires_at bigint NOT NULL
);
CREATE INDEX ferrybus_saga_answers_expiry ON ferrybus_saga_answers (expires_at);
