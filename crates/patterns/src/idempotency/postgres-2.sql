-- The renewals of running requests. They leave the key's own row alone, since a transaction above
-- READ COMMITTED could not update a row that has changed since it began.
CREATE TABLE ferrybus_idempotency_leases (
    owner        bigint PRIMARY KEY,
    -- Milliseconds since 1970.
    locked_until bigint NOT NULL
);

-- Whoever may use the keys may use the new table.
DO $$
DECLARE holder oid;
BEGIN
    FOR holder IN
        SELECT DISTINCT grantee FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_idempotency'::regclass AND privilege_type IN ('INSERT')
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON ferrybus_idempotency_leases TO '
            || CASE holder WHEN 0 THEN 'PUBLIC' ELSE holder::regrole::text END;
    END LOOP;
END $$;
