CREATE TABLE shops (id serial PRIMARY KEY, name text NOT NULL);
INSERT INTO shops (name) VALUES ('Corner Bakery'), ('Harbour Books'), ('North Street Cycles');

-- All that seawall needs. The gate reads the ids.
CREATE ROLE seawall LOGIN REPLICATION PASSWORD 'sample';
GRANT SELECT (id) ON shops TO seawall;
CREATE PUBLICATION seawall FOR TABLE shops;
