-- One JSON object for the server, then one for each table. schema.rs has their fields, and fills in the publication.
WITH RECURSIVE ancestry(child, parent) AS (
  SELECT inhrelid, inhparent FROM pg_inherits
  UNION
  SELECT child, inhparent FROM ancestry JOIN pg_inherits ON inhrelid = parent
), parents AS (
  SELECT child, json_agg(json_build_array(nspname, relname) ORDER BY nspname, relname) AS names
  FROM ancestry JOIN pg_class c ON c.oid = parent JOIN pg_namespace n ON n.oid = relnamespace
  GROUP BY child
), published AS (
  -- As JSON, since PostgreSQL 14 has no row filters or column lists.
  SELECT schemaname, tablename, to_jsonb(p) AS fields FROM pg_publication_tables p WHERE pubname = $publication
)
SELECT json_build_object('server', json_build_object(
  'version', current_setting('server_version_num')::int,
  'wal_level', current_setting('wal_level'),
  'is_standby', pg_is_in_recovery(),
  'standby_names', current_setting('synchronous_standby_names'),
  'keeps_any_wal', current_setting('max_slot_wal_keep_size') = '-1',
  'max_slots', current_setting('max_replication_slots')::int,
  'used_slots', (SELECT count(*) FROM pg_replication_slots),
  'max_senders', current_setting('max_wal_senders')::int,
  'used_senders', (SELECT count(*) FROM pg_stat_replication),
  'role', current_user,
  'may_replicate', EXISTS (
    SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolreplication)
      OR rolname = 'rds_replication' AND pg_has_role(oid, 'member')),
  'publication', (
    SELECT json_build_object('is_whole', pubinsert AND pubupdate AND pubdelete AND pubtruncate, 'via_root', pubviaroot)
    FROM pg_publication WHERE pubname = $publication)))
UNION ALL
SELECT json_build_object('table', json_build_object(
  'name', json_build_array(nspname, relname),
  'kind', relkind,
  'is_logged', relpersistence = 'p',
  'id', c.oid::int8,
  'file', relfilenode::int8,
  'parents', coalesce(parents.names, '[]'),
  'is_published', fields IS NOT NULL,
  'has_row_filter', fields ->> 'rowfilter' IS NOT NULL,
  'has_full_identity', relreplident = 'f',
  'hides_rows', row_security_active(c.oid),
  'columns', (
    SELECT coalesce(json_agg(json_build_object(
      'name', attname,
      'type_id', atttypid::int8,
      'base_type_id', coalesce(nullif(typbasetype, 0), atttypid)::int8,
      'is_text', typcategory IN ('S', 'E'),
      'is_generated', attgenerated <> '',
      'is_listed', coalesce(fields -> 'attnames' ? attname, true),
      'may_select', has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, attnum, 'SELECT'),
      'is_key', EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY (indkey) AND indimmediate
          AND (relreplident = 'd' AND indisprimary OR relreplident = 'i' AND indisreplident))
    ) ORDER BY attnum), '[]')
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)))
FROM pg_class c
JOIN pg_namespace n ON n.oid = relnamespace
LEFT JOIN parents ON child = c.oid
LEFT JOIN published ON schemaname = nspname AND tablename = relname
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_' AND nspname <> 'information_schema'
