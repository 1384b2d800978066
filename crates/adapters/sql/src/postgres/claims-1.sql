-- As `ferrybus_claim` on an ordered queue, but it also leaves the keys with these hashes.
CREATE FUNCTION ferrybus_claim_except(me bigint, source bigint, blocked bigint[], max_count bigint, max_bytes bigint)
RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE ids bigint[];
BEGIN
    -- A second round follows a lost race, and has the lock from its start.
    FOR round IN 1..2 LOOP
        ids := ARRAY(
            SELECT id FROM ferrybus_messages WHERE queue = source AND owner IS NULL
            AND key_hash NOT IN (SELECT * FROM ferrybus_keys_of_others(me, source) UNION ALL SELECT unnest(blocked))
            ORDER BY due_at, id LIMIT max_count);
        EXIT WHEN ids = '{}';
        IF NOT ferrybus_pin(me) THEN RETURN NULL; END IF;
        PERFORM pg_advisory_xact_lock('ferrybus_queues'::regclass::oid::integer, (source % 2147483647)::integer);
        ids := ARRAY(
            SELECT id FROM (
                SELECT id, sum(coalesce(length(payload), 0) + length(headers))
                    OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
                FROM ferrybus_messages WHERE id = ANY (ids) AND coalesce(owner, 0) = 0
                AND key_hash NOT IN (SELECT * FROM ferrybus_keys_of_others(me, source))
            ) AS free WHERE coalesce(bytes_before, 0) < max_bytes);
        EXIT WHEN ids <> '{}';
    END LOOP;
    IF ids <> '{}' THEN
        UPDATE ferrybus_messages SET owner = me WHERE id = ANY (ids);
    END IF;
    RETURN ids;
END $$;
