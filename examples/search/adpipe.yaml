pipelines:
  shop:
    source:
      type: mysql
      url: ${MYSQL_URL}
      start: snapshot
    handlers: [ads.py]
    baseline: {path: baselines}
    # Keep the sink of the engine that you have.
    sinks:
      opensearch:
        type: opensearch
        url: ${OPENSEARCH_URL}
        indexes:
          ads:
            mappings:
              dynamic: strict
              properties:
                title: {type: text, analyzer: english}
                bid: {type: float}
                advertiser: {type: text}
                keywords: {type: keyword}
      meilisearch:
        type: meilisearch
        url: ${MEILISEARCH_URL}
        indexes:
          ads:
            settings:
              searchableAttributes: [title, keywords, advertiser]
              sortableAttributes: [bid]
