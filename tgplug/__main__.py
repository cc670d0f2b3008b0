from tgplug.cli import main

main()
