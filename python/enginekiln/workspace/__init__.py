"""Operations on a user's own lanes and series: create, edit, upgrade, inspect, compare, bisect."""
