"""Bills the requests on a metered store as a provider would. It shares no code with the simulator."""

from collections import Counter

DAY, GB, DAYS_PER_MONTH = 86_400, 2**30, 365.25 / 12


class ReferenceBiller:
    def __init__(self, prices, runtime):
        self.prices, self.runtime = prices, runtime
        self.classes = {price.name: price for price in prices.classes} | {None: prices.classes[0]}
        self.costs_usd = Counter()
        self.objects = {}
        self.restore_weight = None
        """During a restore, the number of expected restores that it represents."""

    def charge_request(self, request):
        is_data = request.key.startswith("data/")
        weight = 1 if self.restore_weight is None else self.restore_weight
        if request.operation == "create":
            price = self.classes[request.storage_class]
            self.objects[request.key] = price, request.size_bytes, self.runtime.now()
            self.costs_usd["put" if is_data else "metadata"] += price.put_per_1000 / 1000
        elif request.operation == "list":
            self.costs_usd["metadata"] += weight * self.prices.list_per_1000 / 1000
        elif request.operation == "delete":
            if request.key in self.objects:
                self._charge_storage(request.key, deleted=True)
        else:
            price = self.objects[request.key][0] if request.key in self.objects else self.classes[None]
            item = "get" if is_data and request.operation == "get" else "metadata"
            self.costs_usd[item] += weight * price.get_per_1000 / 1000
            self.costs_usd["retrieval"] += weight * request.size_bytes / GB * price.retrieval_per_gb
            if self.restore_weight is not None:
                self.costs_usd["egress"] += weight * request.size_bytes / GB * self.prices.egress_per_gb

    def finish_bill(self):
        for key in list(self.objects):
            self._charge_storage(key, deleted=False)
        return self.costs_usd

    def _charge_storage(self, key, deleted):
        price, size_bytes, created = self.objects.pop(key)
        days, per_byte_day = (self.runtime.now() - created) / DAY, price.gb_month / GB / DAYS_PER_MONTH
        billed_bytes = max(size_bytes, price.minimum_bytes)
        self.costs_usd["storage" if key.startswith("data/") else "metadata"] += (
            size_bytes * days * per_byte_day
        )
        self.costs_usd["minimum_size"] += (billed_bytes - size_bytes) * days * per_byte_day
        if deleted:
            self.costs_usd["early_deletion"] += (
                billed_bytes * max(price.minimum_days - days, 0) * per_byte_day
            )
