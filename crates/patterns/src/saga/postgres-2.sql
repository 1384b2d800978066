-- The waits for events. One that ended without its event stays, so that a late event can be noted.
CREATE TABLE ferrybus_saga_waits (
    uid        text COLLATE "C" NOT NULL REFERENCES ferrybus_sagas ON DELETE CASCADE,
    -- Its place among the saga's steps.
    place      bigint NOT NULL,
    name       text NOT NULL,
    version    bigint NOT NULL,
    -- The event's type and version, as TYPE@VERSION.
    event      text NOT NULL,
    key        text NOT NULL,
    -- It takes no event that arrived before this.
    not_before bigint NOT NULL,
    is_live    bigint NOT NULL,
    -- 1 until a poll has found no event for it.
    is_new     bigint NOT NULL,
    PRIMARY KEY (uid, place)
);
CREATE INDEX ferrybus_saga_waits_key ON ferrybus_saga_waits (name, event, key);
CREATE INDEX ferrybus_saga_waits_new ON ferrybus_saga_waits (name) WHERE is_new = 1;

-- The events that no wait has taken yet.
CREATE TABLE ferrybus_saga_events (
    -- A UUID, in the order of arrival.
    id         text COLLATE "C" PRIMARY KEY,
    name       text NOT NULL,
    event      text NOT NULL,
    key        text NOT NULL,
    arrived_at bigint NOT NULL,
    -- 1 until a poll has found no wait for it.
    is_new     bigint NOT NULL,
    payload    bytea NOT NULL
);
CREATE INDEX ferrybus_saga_events_key ON ferrybus_saga_events (name, event, key);
CREATE INDEX ferrybus_saga_events_new ON ferrybus_saga_events (name) WHERE is_new = 1;
CREATE INDEX ferrybus_saga_events_age ON ferrybus_saga_events (name, arrived_at);

-- Each role gets the rights on the new tables that it has on ferrybus_sagas. One that may move an
-- instance on may also delete the wait and the event that it is done with.
DO $$
DECLARE held record;
BEGIN
    FOR held IN
        SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_sagas'::regclass
    LOOP
        EXECUTE format('GRANT %s ON ferrybus_saga_waits, ferrybus_saga_events TO %s',
            replace(held.privilege_type, 'UPDATE', 'UPDATE, DELETE'),
            CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END);
    END LOOP;
END $$;
