from keras_activations.cli import main

raise SystemExit(main())
