-- A table in a logical publication cannot be updated without a primary key.
ALTER TABLE ferrybus_events_head ADD COLUMN id smallint PRIMARY KEY DEFAULT 1;
