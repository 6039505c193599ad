"""What was spent, a row for each model call. It holds no text, and outlives its conversation."""

import time
from datetime import date, timedelta

from sqlalchemy import func, insert, select

from perdure.errors import QueueFull
from perdure.store.schema import UsageRow
from perdure.store.transaction import Transaction
from perdure.types.messages import Usage
from perdure.types.tenants import DailyUsage, tenant_of

_EPOCH = date(1970, 1, 1)
_INSERT = insert(UsageRow)
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def record(tx: Transaction, id: str, turn_id: str, model: str, spent: Usage) -> None:
    if spent.total or spent.cost:
        who = {"id": id, "day": _today(), "tenant": tenant_of(turn_id), "model": model}
        tx.run(_INSERT, who | spent.model_dump(include={*_COUNTS, "cost"}))


def check_budget(tx: Transaction, tenant: str) -> None:
    if budget := tx.settings.max_daily_cost_per_tenant:
        spent = tx.db.scalar(select(func.sum(UsageRow.cost)).where(UsageRow.tenant == tenant, UsageRow.day == _today()))
        if (spent or 0) >= budget:
            raise QueueFull(f"The budget of ${budget:g} a day is used up. It starts anew at midnight, UTC.")


def report(tx: Transaction, since: date | None, until: date | None) -> list[DailyUsage]:
    group = (UsageRow.day, UsageRow.tenant, UsageRow.model)
    sums = [func.sum(getattr(UsageRow, name)).label(name) for name in (*_COUNTS, "cost")]
    query = select(*group, *sums, (func.count() - func.count(UsageRow.cost)).label("unpriced")).where(
        UsageRow.day.between(((since or _EPOCH) - _EPOCH).days, ((until or date.max) - _EPOCH).days),
        *tx.ours(UsageRow.tenant),
    )
    return [
        DailyUsage.model_validate(
            dict(row)
            | {"day": _EPOCH + timedelta(row["day"]), "cost": None if row["unpriced"] else round(row["cost"], 9)}
        )
        for row in tx.run(query.group_by(*group).order_by(*group)).mappings()
    ]


def _today() -> int:
    return int(time.time() // 86_400)
