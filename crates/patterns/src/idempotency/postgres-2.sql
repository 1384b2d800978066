-- The renewals of running requests. They leave the key's own row alone, since a transaction above
-- READ COMMITTED could not update a row that has changed since it began.
CREATE TABLE ferrybus_idempotency_leases (
    owner        bigint PRIMARY KEY,
    -- Milliseconds since 1970.
    locked_until bigint NOT NULL
);

-- Each role gets the rights on the new table that it has on ferrybus_idempotency.
DO $$
DECLARE held record;
BEGIN
    FOR held IN
        SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_idempotency'::regclass
    LOOP
        EXECUTE format('GRANT %s ON ferrybus_idempotency_leases TO %s', held.privilege_type,
            CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END);
    END LOOP;
END $$;
