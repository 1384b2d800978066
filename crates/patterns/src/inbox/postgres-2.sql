-- The message's own time, in milliseconds since 1970.
ALTER TABLE ferrybus_inbox ADD COLUMN sent_at bigint;
-- A hash of the payload, if the message's id need not be unique.
ALTER TABLE ferrybus_inbox ADD COLUMN digest bigint;

-- For each group, the time of the newest message whose record may have been deleted.
CREATE TABLE ferrybus_inbox_horizons (
    group_name      text PRIMARY KEY,
    forgotten_until bigint NOT NULL
);

-- Each role gets the rights on the new table that it has on ferrybus_inbox.
DO $$
DECLARE held record;
BEGIN
    FOR held IN
        SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_inbox'::regclass
    LOOP
        EXECUTE format('GRANT %s ON ferrybus_inbox_horizons TO %s', held.privilege_type,
            CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END);
    END LOOP;
END $$;
