-- The message's own time, in milliseconds since 1970.
ALTER TABLE ferrybus_inbox ADD COLUMN sent_at bigint;
-- A hash of the payload, if the message's id need not be unique.
ALTER TABLE ferrybus_inbox ADD COLUMN digest bigint;

-- For each group, the time of the newest message whose record may have been deleted.
CREATE TABLE ferrybus_inbox_horizons (
    group_name      text PRIMARY KEY,
    forgotten_until bigint NOT NULL
);

-- Whoever may use the inbox may use the new table.
DO $$
DECLARE holder oid;
BEGIN
    FOR holder IN
        SELECT DISTINCT grantee FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_inbox'::regclass AND privilege_type IN ('INSERT')
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE ON ferrybus_inbox_horizons TO '
            || CASE holder WHEN 0 THEN 'PUBLIC' ELSE holder::regrole::text END;
    END LOOP;
END $$;
