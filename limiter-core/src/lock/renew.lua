-- Sets the lease of KEYS[1] to ARGV[2] milliseconds, if the token ARGV[1] holds it. 0 releases it.
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
