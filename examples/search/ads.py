from adpipe_handlers import Document, Many, One


class Ads(Document):
    tables, topic = ["shop.ads"], "ads"
    related = {
        # With `columns`, a change of balance refreshes no ad.
        "advertiser": One("shop.advertisers", on="advertiser_id", columns=["name"]),
        "keywords": Many("shop.keywords", through="shop.ad_keywords", on="ad_id", to="keyword_id"),
    }

    def document(self, row):
        if not row["active"] or not row["advertiser"]:
            return None
        return {
            "title": row["title"],
            "bid": float(row["bid"]),
            "advertiser": row["advertiser"]["name"],
            "keywords": [keyword["word"] for keyword in row["keywords"]],
        }
