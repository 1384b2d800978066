-- One saga that waits before its pivot, and one that is at its pivot.
INSERT INTO ferrybus_saga_definitions VALUES ('trip', 2,
    '[[["think","reversible",{"wait":null},null],["payment","pivot","pay",null]],null]', 'flowchart TD');
INSERT INTO ferrybus_sagas VALUES
    ('u3', 'trip', 'early', 2, 'running', 'think', 0, '{"place":0,"stage":"wait"}', '{}', NULL, x'', 0, 1000, 2000, 9000000000000),
    ('u4', 'trip', 'paying', 2, 'running', 'payment', 0, '{"place":1,"stage":"act"}', '{}', NULL, x'', 0, 1000, 2000, 9000000000000);
