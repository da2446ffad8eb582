#!/usr/bin/env bash
# ADAS as in the paper: GTA5 → Cityscapes, IDD and Mapillary. Run on miniatures only, not yet at size.
#   bash recipes/gta.sh DATA OUT         DATA holds gta5/, cityscapes/, idd/ and mapillary/
#   CLASSES=7 gives the 7-class protocol.
source "$(dirname "$0")/setup.sh"
S=gta5=$DATA/gta5 CLASSES=${CLASSES:-19}
names=(cityscapes idd mapillary) targets=()
for name in "${names[@]}"; do targets+=("$name=$DATA/$name"); done

run adas_mtdt.py --source "$S" --target "${targets[@]}" --classes "$CLASSES" --seed "$SEED" --out "$OUT/mtdt"
run adas_bars.py --translated "$OUT/mtdt" --target "${targets[@]}" --seed "$SEED" --out "$OUT/adas"
# Here --target only sets the batch: as many labelled crops a step as ADAS has.
run adas_bars.py --source "$S" --target "${targets[@]}" --no-bars-source --no-bars-target --classes "$CLASSES" \
    --seed "$SEED" --out "$OUT/source_only"

for name in "${names[@]}"; do
    for row in source_only adas; do
        run 01_prior.py --model "$OUT/$row" --data "$name:val=$DATA/$name" --out "$OUT/scores/${row}_$name"
    done
done
for name in "${names[@]}"; do
    tool report "$OUT" --data "$name:val=$DATA/$name" --rows "source_only_$name" "adas_$name" --picture "results_$name.png"
done
