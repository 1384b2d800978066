-- ANALYZE copies sample values into pg_statistic, where they would outlive an erasure. The first
-- change stops that, and the second, which rewrites nothing, drops the samples that are there.
ALTER TABLE ferrybus_keys ALTER COLUMN secret SET STATISTICS 0;
ALTER TABLE ferrybus_keys ALTER COLUMN secret TYPE bytea;

-- The fingerprints of the application's keys that wrap the secrets. Once it has a row, no secret is
-- stored in the clear.
CREATE TABLE ferrybus_key_wrappers (fingerprint bytea PRIMARY KEY);

-- Whoever may make keys may use the new table.
DO $$
DECLARE holder oid;
BEGIN
    FOR holder IN
        SELECT DISTINCT grantee FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_keys'::regclass AND privilege_type IN ('INSERT', 'UPDATE')
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, DELETE ON ferrybus_key_wrappers TO '
            || CASE holder WHEN 0 THEN 'PUBLIC' ELSE holder::regrole::text END;
    END LOOP;
END $$;
