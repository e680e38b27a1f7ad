from shop_handlers.tables import Orders

from adpipe.testing import Harness


def test_paying_an_order_is_announced_once():
    with Harness(Orders, options={"currency": "EUR"}) as shop:
        shop.write("shop.orders", {"id": 1, "state": "new", "total": 30})
        _, payment = shop.update("shop.orders", {"id": 1}, {"state": "paid"})
        assert (payment.topic, payment.data) == ("payments", {"total": 30, "currency": "EUR"})
        assert len(shop.update("shop.orders", {"id": 1}, {"total": 35})) == 1
