"""Baselines on an S3-compatible server."""

import os
from urllib.request import ProxyHandler, build_opener

import fsspec
import pytest

from adpipe.testing import replay
from adpipe.testing.servers import Server
from adpipe_snapshots import Superseded, recover
from tests.baselines.shop import Shop, Writer, lines

KEY, SECRET = "test-key", "test-secret-of-the-store"


class MinIO(Server):
    specs = ["minio-server"]

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def _launch(self):
        self._spawn(
            [self.prefix / "bin/minio", "server", "--address", f"{self.host}:{self.port}", "data"],
            {
                "MINIO_ROOT_USER": KEY,
                "MINIO_ROOT_PASSWORD": SECRET,
                "MINIO_BROWSER": "off",
                "MINIO_UPDATE": "off",
            },
        )

    def _probe(self):
        build_opener(ProxyHandler({})).open(f"{self.url}/minio/health/cluster", timeout=5).close()


@pytest.fixture(scope="module")
def options():
    """For the driver, which is kept from the machine's own AWS settings and metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(variable)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        with MinIO() as server:
            patch.setenv("no_proxy", server.host)
            yield {"endpoint_url": server.url, "key": KEY, "secret": SECRET}


def test_create_keep_recover_and_supersede(options, mysql, rabbitmq, name, tmp_path, request):
    files = fsspec.filesystem("s3", use_listings_cache=False, **options)
    files.mkdir(name)
    path = f"s3://{name}/ads [eu]"
    shop = Shop(tmp_path, mysql, name, broker=rabbitmq, path=path, storage=options, keep=1)
    shop.create()
    request.getfixturevalue("inline_worker")
    second = shop.create()["id"]
    Writer(shop).write(3)
    shop.run()

    line = ["recover", "--baseline", f"{path}/test", "--amqp", rabbitmq.url, "--until-idle"]
    line += [f"--storage={key}={value}" for key, value in options.items()]
    assert replay(lines(shop.succeed(*line, config=False).stdout)) == shop.table()
    shop.succeed("baseline", "check")
    assert shop.findings() == []
    stored = [file.split("/")[3] for file in files.find(name)]
    assert sorted(stored) == [second, second, "latest.json"]

    shop.execute("ALTER TABLE ads ADD COLUMN region INT DEFAULT 3")
    shop.run()
    shop.listed()  # the pipeline waits only a moment for the store
    with pytest.raises(Superseded):
        next(recover(f"{path}/test", rabbitmq.url, storage=options))


@pytest.mark.parametrize("secret", [SECRET, "a-wrong-secret"])
def test_a_missing_bucket_or_a_wrong_secret(options, shop, name, secret, caplog):
    shop.pipeline["baseline"] |= {"path": f"s3://{name}", "storage": options | {"secret": secret}}
    said = shop.fail("baseline", "create")
    assert ("bucket does not exist" if secret == SECRET else "signature") in said
    assert secret not in said + caplog.text
    assert [level for level, _ in shop.findings()] == ["error"]
