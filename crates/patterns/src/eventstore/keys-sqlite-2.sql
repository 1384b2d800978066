-- The fingerprints of the application's keys that wrap the secrets. Once it has a row, no secret is
-- stored in the clear.
CREATE TABLE ferrybus_key_wrappers (fingerprint BLOB PRIMARY KEY) STRICT;
