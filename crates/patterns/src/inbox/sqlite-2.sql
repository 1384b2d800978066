-- The message's own time, in milliseconds since 1970.
ALTER TABLE ferrybus_inbox ADD COLUMN sent_at INTEGER;
-- A hash of the payload, if the message's id need not be unique.
ALTER TABLE ferrybus_inbox ADD COLUMN digest INTEGER;

-- For each group, the time of the newest message whose record may have been deleted.
CREATE TABLE ferrybus_inbox_horizons (
    group_name      TEXT PRIMARY KEY,
    forgotten_until INTEGER NOT NULL
) STRICT;
