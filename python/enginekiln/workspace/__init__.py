"""What users do to their own lanes and series: create, edit, upgrade, compare and bisect."""
