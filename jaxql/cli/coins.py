"""`jaxql coins`."""

import argparse
import collections
import re

import jaxql
from jaxql.cli import flags, output
from jaxql.cli.parser import CommandParser
from jaxql.errors import JaxqlError
from jaxql.parsing import parse_choice

MAX_PRINTED_COINS = 20  # a longer solution is printed as a count of each denomination


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "coins", nargs="+", metavar="COIN", help="up to 32 denominations: 1 2 5, 1,2,5 or [1, 2, 5]"
    )
    parser.add_argument("--amount", required=True, metavar="N", help="from 0 to 1,000,000")
    parser.add_argument(
        "--preset",
        default="exact",
        metavar="{exact,classic}",
        help="classic is epsilon-greedy Q-learning from the full amount; default: exact",
    )
    parser.add_argument("--episodes", metavar="N", help="with classic: episodes; default: 80")
    parser.add_argument(
        "--seeds", metavar="N|A:B", help="with classic: a count from 0, or a range; default: 1"
    )
    flags.add_json_flag(parser)


def _print_solution(count: int | None, coins: list[int]) -> None:
    if count is None:
        print("No solution was found in these episodes, but one may exist.")
    elif count < 0:
        print(f"Minimum coins required: {count} (impossible)")
    else:
        print(f"Minimum coins required: {count}")
    if len(coins) > MAX_PRINTED_COINS:
        terms = [f"{quantity} x {coin}" for coin, quantity in collections.Counter(coins).items()]
        print(f"Coins: {', '.join(terms)}")
    elif coins:
        print(f"Coins: {', '.join(map(str, coins))}")


def _run_exact(coins: str, args: argparse.Namespace) -> None:
    if args.episodes or args.seeds:
        raise JaxqlError("--episodes and --seeds require --preset classic")
    change = jaxql.fewest_coins(coins, args.amount)
    if args.json:
        output.print_json(change._asdict())
        return
    _print_solution(change.count, change.coins)
    print(f"Certified: a full pass changed nothing ({change.transitions:,} transitions).")


def _run_classic(coins: str, args: argparse.Namespace) -> None:
    change, counts = jaxql.classic_coins(
        coins, args.amount, episodes=args.episodes, seeds=args.seeds or 1
    )
    if args.json:
        output.print_json(change._asdict() | {"counts": counts})
        return
    _print_solution(change.count, change.coins)
    if change.count is not None and len(counts) > 1:
        print(f"{counts.count(change.count):,} of {len(counts):,} seeds found that few.")
    print("This is not certified. Without --preset classic, the answer is.")


def run_command(args: argparse.Namespace) -> None:
    coins = " ".join(args.coins)
    if re.search(r"(^|,)0\d", coins):  # such as 1,000
        raise JaxqlError(f"commas separate the coins in {coins!r}; write a thousand as 1000")
    if parse_choice("preset", args.preset, ("exact", "classic")) == "classic":
        _run_classic(coins, args)
    else:
        _run_exact(coins, args)
