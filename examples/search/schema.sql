CREATE DATABASE shop;
USE shop;

CREATE TABLE advertisers (
    id INT PRIMARY KEY,
    name VARCHAR(100) NOT NULL,
    balance DECIMAL(12, 2) NOT NULL DEFAULT 0
);
CREATE TABLE ads (
    id INT PRIMARY KEY,
    advertiser_id INT NOT NULL,
    title VARCHAR(200) NOT NULL,
    bid DECIMAL(8, 2) NOT NULL,
    active BOOLEAN NOT NULL DEFAULT TRUE,
    FOREIGN KEY (advertiser_id) REFERENCES advertisers (id)
);
CREATE TABLE keywords (
    id INT PRIMARY KEY,
    word VARCHAR(50) NOT NULL
);
CREATE TABLE ad_keywords (
    ad_id INT,
    keyword_id INT,
    PRIMARY KEY (ad_id, keyword_id),
    FOREIGN KEY (ad_id) REFERENCES ads (id),
    FOREIGN KEY (keyword_id) REFERENCES keywords (id)
);

INSERT INTO advertisers VALUES (1, 'Northwind Cycles', 500), (2, 'Harbour Books', 80);
INSERT INTO ads VALUES
    (1, 1, 'Steel touring frames', 1.25, TRUE),
    (2, 1, 'Winter tyres', 0.40, FALSE),
    (3, 2, 'Maps of the coast road', 0.75, TRUE);
INSERT INTO keywords VALUES (1, 'bicycle'), (2, 'travel');
INSERT INTO ad_keywords VALUES (1, 1), (1, 2), (2, 1), (3, 2);
