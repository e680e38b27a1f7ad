"""The `redis` sink: sets or deletes one key for each row."""

from adpipe_redis.sink import RedisSettings, RedisSink

__all__ = ["RedisSettings", "RedisSink"]
