-- ANALYZE copies sample values into pg_statistic, where they would outlive an erasure. The first
-- change stops that, and the second, which rewrites nothing, drops the samples that are there.
ALTER TABLE ferrybus_keys ALTER COLUMN secret SET STATISTICS 0;
ALTER TABLE ferrybus_keys ALTER COLUMN secret TYPE bytea;

-- The fingerprints of the application's keys that wrap the secrets. Once it has a row, no secret is
-- stored in the clear.
CREATE TABLE ferrybus_key_wrappers (fingerprint bytea PRIMARY KEY);

-- Each role gets the rights on the new table that it has on ferrybus_keys. A rotation deletes where it would update.
DO $$
DECLARE held record;
BEGIN
    FOR held IN
        SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_keys'::regclass
    LOOP
        EXECUTE format('GRANT %s ON ferrybus_key_wrappers TO %s', replace(held.privilege_type, 'UPDATE', 'DELETE'),
            CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END);
    END LOOP;
END $$;
