"""The config of the MongoDB source."""

from adpipe.plugin import Secret, SourceSettings, Tls, Url

SCHEMES = ("mongodb", "mongodb+srv")


class MongoSettings(SourceSettings, frozen=True, kw_only=True):
    #: A connection string, with any of the driver's options.
    url: Url
    password: Secret | None = None
    tls: Tls | None = None

    def __post_init__(self) -> None:
        for url in filter(None, (self.url, self.scan.url)):
            if url.partition("://")[0] not in SCHEMES:
                raise ValueError("a MongoDB URL starts with mongodb:// or mongodb+srv://")

    @property
    def database(self) -> str | None:
        """The one database that `tables` names, if so. Rights on it alone are then enough."""
        names = {table.partition(".")[0] for table in self.tables or () if table[:1] != "!"}
        if len(names) == 1 and not set("*?[").intersection(name := names.pop()):
            return name
        return None
