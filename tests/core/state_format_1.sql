-- A dump of a state database of format 1. It never changes.
BEGIN TRANSACTION;
CREATE TABLE adpipe_dead_letters (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	digest VARCHAR(150) NOT NULL, 
	pipeline VARCHAR(150) NOT NULL, 
	letter TEXT NOT NULL, 
	UNIQUE (digest)
);
INSERT INTO "adpipe_dead_letters" VALUES(1,'2de4bea6cbb4b117f68cf039ec884316fa06b43ef4586f54889c0ff73b28ddbf','shop','{"id": "f9757bb5-008b-11f2-a72b-02fc00000001:3:2", "event_id": "f9757bb5-008b-11f2-a72b-02fc00000001:3:2", "error": "Ads.on_write failed on the write in shop.ads, key {\"id\":2}, at binlog.000001:850 GTIDs f9757bb5-008b-11f2-a72b-02fc00000001:1-3:\nIt gave a str, which is not a message.\nReturn event.message(data=...), event.notify(topic, data), several of them, or None.", "failed_at": 1798221162.0228286, "table": "shop.ads", "op": "write", "key": {"id": 2}, "row": {"id": 2, "v": 0}, "old": null, "time": "2026-12-25T17:52:41.810387+00:00", "source": {"file": "binlog.000001", "offset": 553, "gtid": "f9757bb5-008b-11f2-a72b-02fc00000001:3", "server_id": 31655}, "position": {"format": 1, "file": "binlog.000001", "offset": 850, "server": "f9757bb5-008b-11f2-a72b-02fc00000001", "created": 1798221160, "gtids": "f9757bb5-008b-11f2-a72b-02fc00000001:1-3"}, "sink": null, "message": null}');
CREATE TABLE adpipe_jobs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	pipeline VARCHAR(150) NOT NULL, 
	kind VARCHAR(150) NOT NULL, 
	arguments TEXT, 
	progress TEXT, 
	result TEXT, 
	error TEXT, 
	ended_at DOUBLE, 
	asker VARCHAR(150)
);
INSERT INTO "adpipe_jobs" VALUES(1,'shop','backfill','{"tables": ["shop.ads"], "sinks": null}',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE adpipe_leases (
	name VARCHAR(150) NOT NULL, 
	token VARCHAR(150) NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	holder TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "adpipe_leases" VALUES('pipeline shop','',0.0,'{"host": "host", "pid": 24487, "pid_space": "host"}');
CREATE TABLE adpipe_pipelines (
	name VARCHAR(150) NOT NULL, 
	reserved_seq BIGINT NOT NULL, 
	stale_count BIGINT NOT NULL, 
	source_type VARCHAR(150), 
	position TEXT, 
	timeline VARCHAR(150), 
	handler_versions TEXT, 
	report TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "adpipe_pipelines" VALUES('shop',1798221161950638,1,'mysql','{"format": 1, "file": "binlog.000001", "offset": 850, "server": "f9757bb5-008b-11f2-a72b-02fc00000001", "created": 1798221160, "gtids": "f9757bb5-008b-11f2-a72b-02fc00000001:1-3"}','9de130d8e2b346e7ba59876b4b48a0eb','{"Ads": "1", "PassThrough": "1"}','{"state": "stopped", "stage": "live", "lag": 0.0915987491607666, "caught_up_at": 1798221161.975574, "last_contact": 1798221162.022153, "troubles": {}, "error": null, "events": 2, "reported_at": 1798221162.0671728}');
CREATE TABLE adpipe_stale (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	pipeline VARCHAR(150) NOT NULL, 
	sink VARCHAR(150) NOT NULL, 
	table_name TEXT NOT NULL, 
	cause VARCHAR(150) NOT NULL, 
	reason TEXT NOT NULL, 
	vanished BOOLEAN NOT NULL, 
	since DOUBLE NOT NULL
);
INSERT INTO "adpipe_stale" VALUES(1,'shop','log','"shop.ads"','dead letter','"it has dead letters"',0,1.79822116205000424385e+09);
CREATE TABLE adpipe_store (
	scope VARCHAR(150) NOT NULL, 
	"key" BLOB NOT NULL, 
	value BLOB NOT NULL, 
	PRIMARY KEY (scope, "key")
);
INSERT INTO "adpipe_store" VALUES('source shop',X'7461626C652F312F6433626536653732636631303932373330656365636363383937343462373530',X'5B2273686F70222C22616473225D');
INSERT INTO "adpipe_store" VALUES('topics shop',X'91AB372DDD21F89DB7F9C50ACC94BEE57B350F10BF437F6727C9DECEC922AB6A',X'5B2273686F702E616473222C202273686F702E616473225D');
CREATE TABLE adpipe_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT adpipe_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "adpipe_version" VALUES('1');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('adpipe_dead_letters',1);
INSERT INTO "sqlite_sequence" VALUES('adpipe_stale',1);
INSERT INTO "sqlite_sequence" VALUES('adpipe_jobs',1);
COMMIT;
